"""Turns a compiled descriptor set into message classes."""

from pathlib import Path

from google.protobuf import descriptor_pb2, descriptor_pool, message_factory
from google.protobuf.internal.enum_type_wrapper import EnumTypeWrapper


def load_messages(module_file: str) -> dict[str, object]:
    """The names defined by the `.binpb` file beside a module, and its `DESCRIPTOR`.

    The pool is private because `tritonclient` and `kserve` define the same symbols in the default one.
    """
    descriptor_set = descriptor_pb2.FileDescriptorSet.FromString(Path(module_file).with_suffix(".binpb").read_bytes())
    pool = descriptor_pool.DescriptorPool()
    for file in descriptor_set.file:
        pool.Add(file)
    descriptor = pool.FindFileByName(descriptor_set.file[-1].name)
    messages = {name: message_factory.GetMessageClass(kind) for name, kind in descriptor.message_types_by_name.items()}
    enums = {name: EnumTypeWrapper(kind) for name, kind in descriptor.enum_types_by_name.items()}
    return {"DESCRIPTOR": descriptor, **messages, **enums}
