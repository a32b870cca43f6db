"""PyTorch's two files that hold a whole program: what `torch.export` saves, and TorchScript."""

import zipfile
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from corkage.servables.libraries.library_handler import LibraryHandler, refusing_bad_values
from corkage.servables.libraries.predictor import Arrays, Declarations, Predictor
from corkage.servables.python.declarations import ANY_DATATYPE, ContractError
from corkage_client.wire.datatypes import DATATYPES, NUMPY_TYPES

_MADE_UP_ROWS, _MOST_MADE_UP_VALUES = 8, 2**22


class OvmsPythonModel(LibraryHandler):
    def load(self, file: Path, kwargs: dict[str, Any]) -> Predictor:
        parts = (
            {name.partition("/")[2] for name in zipfile.ZipFile(file).namelist()} if zipfile.is_zipfile(file) else ()
        )
        is_script = "constants.pkl" in parts
        if not is_script and (not parts or "data.pkl" in parts):
            raise ContractError(
                "it holds no program, as torch.export.save or torch.jit.save writes one. What torch.save writes needs "
                "the code of its model, so export it, or load it in a model.py"
            )
        device = _device(kwargs["device"])
        return _script(file, device, is_traced="traced_inputs.pkl" in parts) if is_script else _exported(file, device)


class _Tensors:
    """`examples` has a shape that is known to work for each input, if there is one."""

    def __init__(self, declared: Declarations, examples: Mapping[str, Sequence[int]]) -> None:
        self.declared: Declarations | None = declared
        self._types, self._examples = {name: NUMPY_TYPES.get(each[0]) for name, each in declared.items()}, examples

    def made_up(self) -> Iterator[Arrays]:
        random, shapes = np.random.default_rng(0), {name: (1, *each[1:]) for name, each in self._examples.items()}
        is_open = all(shape and shape[0] == -1 for _, shape in (self.declared or {}).values())
        if shapes and is_open and sum(map(np.prod, shapes.values())) <= _MOST_MADE_UP_VALUES:
            for _ in range(_MADE_UP_ROWS):
                yield {name: _made_up(random, shape, self._types[name]) for name, shape in shapes.items()}


class TorchPredictor(Predictor):
    library, batch_rows = "PyTorch", 64

    def __init__(self, module: Any, call: Callable[[dict[str, Any]], Any], device: Any) -> None:
        import torch

        self._torch, self._module, self._call, self._device = torch, module, call, device
        self.version, self.device = str(torch.__version__), "CPU" if device.type == "cpu" else f"CUDA.{device.index}"
        self._floats = next((each.dtype for each in module.parameters() if each.is_floating_point()), None)

    def predict(self, arrays: Arrays) -> dict[str, Any]:
        torch = self._torch
        # PyTorch has no error of its own for a shape or an index that does not suit the model.
        with torch.no_grad(), refusing_bad_values(AssertionError, IndexError, RuntimeError):
            answer = self._call({name: self._tensor(name, array) for name, array in arrays.items()})
        return {name: _array(each) for name, each in _named("", answer)}

    def takes(self, shapes: Mapping[str, Sequence[int]], datatypes: Mapping[str, str]) -> bool:
        random = np.random.default_rng(0)
        try:
            self.predict(
                {name: _made_up(random, shape, NUMPY_TYPES[datatypes[name]]) for name, shape in shapes.items()}
            )
        except Exception:  # The model's own code may raise anything.
            return False
        return True

    def _tensor(self, name: str, array: Any) -> Any:
        tensor = self._torch.from_numpy(np.array(array)).to(self._device)
        # JSON's numbers arrive as FP64 where the file does not say what it takes.
        is_open = (self.inputs.declared or {})[name][0] == ANY_DATATYPE
        takes_own_type = self._floats == self._torch.bfloat16 or (is_open and self._floats)
        return tensor.to(self._floats) if takes_own_type and tensor.is_floating_point() else tensor


def _device(target: str) -> Any:
    import torch

    if target == "CPU":
        return torch.device("cpu")
    index = int(target.partition(".")[2] or 0)
    if index >= torch.cuda.device_count():
        raise ContractError(f"target_device is {target}, and PyTorch {torch.__version__} finds no such GPU")
    # These would round FP32 to three digits unasked.
    torch.backends.cudnn.allow_tf32 = torch.backends.cuda.matmul.allow_tf32 = False
    return torch.device("cuda", index)


def _exported(file: Path, device: Any) -> TorchPredictor:
    import torch
    from torch.export.passes import move_to_device_pass
    from torch.utils import _pytree as trees

    with file.open("rb") as content:
        program = move_to_device_pass(torch.export.load(content), device)
    _refuse_state(program)
    nodes = {node.name: node for node in program.graph.nodes}
    arguments = [each.arg for each in program.graph_signature.input_specs if each.kind.name == "USER_INPUT"]
    fakes = {each.name: nodes[each.name].meta["val"] for each in arguments if type(each).__name__ == "TensorArgument"}
    module = program.module()

    def call(tensors: dict[str, Any]) -> Any:
        flat = [tensors[each.name] if each.name in fakes else each.value for each in arguments]
        positional, keywords = trees.tree_unflatten(flat, program.call_spec.in_spec)
        return module(*positional, **keywords)

    model = TorchPredictor(module, call, device)
    examples = trees.tree_leaves(program.example_inputs or ())
    shapes = (each.shape for each in examples if isinstance(each, torch.Tensor))
    model.inputs = _Tensors(_declared(fakes.items()), dict(zip(fakes, shapes, strict=False)))
    results = [nodes[each].meta["val"] if each in nodes else each for each in program.graph_signature.user_outputs]
    model.outputs = _declared(_named("", trees.tree_unflatten(results, program.call_spec.out_spec)))
    return model


def _refuse_state(program: Any) -> None:
    """What one caller left in the model would change the next one's answer."""
    held = {*program.graph_signature.inputs_to_buffers, *program.graph_signature.inputs_to_parameters}
    written = [*program.graph_signature.buffers_to_mutate.values()] + [
        node.args[0].name
        for node in program.graph.nodes
        if getattr(getattr(node.target, "_schema", None), "is_mutable", False)
        and getattr(node.args[0], "name", "") in held
    ]
    if written:
        raise ContractError(f"each call changes its {written[0]}, as in training; call eval() before you export it")


def _script(file: Path, device: Any, *, is_traced: bool) -> TorchPredictor:
    import torch

    module = torch.jit.load(file, map_location=device, _restore_shapes=is_traced).eval()
    required = [each for each in module.forward.schema.arguments[1:] if not each.has_default_value()]
    if odd := [each for each in required if str(each.type) != "Tensor"]:
        raise ContractError(f"its argument {odd[0].name} is a {odd[0].type}, and not a tensor; call it in a model.py")
    names = [each.name for each in required]
    model = TorchPredictor(module, lambda tensors: module(*map(tensors.get, names)), device)
    model.inputs = _Tensors(dict.fromkeys(names, (ANY_DATATYPE, None)), {})
    before = [each.clone() for each in module.buffers()]
    for examples in _likely_inputs(module, names):
        shapes = {name: shape or () for name, (_, shape) in examples.items()}
        datatypes = {name: datatype for name, (datatype, _) in examples.items()}
        if model.takes(shapes, datatypes):
            declared = {name: (datatypes[name], _open_sizes(model, name, shapes, datatypes)) for name in names}
            model.inputs = _Tensors(dict(declared), shapes)
            break
    if not all(torch.equal(*pair) for pair in zip(before, module.buffers(), strict=True)):
        raise ContractError("each call changes its buffers, as in training; call eval() before you trace it")
    return model


def _likely_inputs(module: Any, names: list[str]) -> Iterator[Declarations]:
    """A trace keeps its examples. A script has only its first weights to go by."""
    types = [each.type() for each in module.graph.inputs()][1 : len(names) + 1]
    if all(each.sizes() is not None for each in types):
        yield {name: (_datatype(each.dtype()), each.sizes()) for name, each in zip(names, types, strict=True)}
    layer = next((each for each in module.modules() if any(True for _ in each.parameters(recurse=False))), None)
    # The weights of other layers, such as an LSTM's or an embedding's, do not show the shape of an input.
    if len(names) == 1 and layer is not None and layer.original_name in ("Linear", "Conv1d", "Conv2d", "Conv3d"):
        weights = layer.weight
        for side in (224, 32, 28) if weights.ndim > 2 else (0,):
            yield {names[0]: (_datatype(weights.dtype), [2, weights.shape[1], *[side] * (weights.ndim - 2)])}


def _open_sizes(model: TorchPredictor, name: str, shapes: Mapping[str, Any], datatypes: Mapping[str, str]) -> list[int]:
    """An axis is open if the model takes twice its size, in this input alone or in all that have that size there."""

    def doubled(axis: int, others_too: bool) -> dict[str, list[int]]:
        size = shapes[name][axis]
        return {
            each: [
                2 * own if (place, own) == (axis, size) and (others_too or each == name) else own
                for place, own in enumerate(shape)
            ]
            for each, shape in shapes.items()
        }

    return [
        -1 if any(model.takes(doubled(axis, others_too), datatypes) for others_too in (True, False)) else size
        for axis, size in enumerate(shapes[name])
    ]


def _declared(named: Any) -> Declarations:
    return {
        name: (_datatype(each.dtype), [size if type(size) is int else -1 for size in each.shape])
        for name, each in named
    }


def _datatype(dtype: Any) -> str:
    """BF16 travels as FP32, which holds each of its values, since NumPy by itself has no such type."""
    return DATATYPES[np.dtype(str(dtype).removeprefix("torch.").replace("bfloat16", "float32"))]


def _named(name: str, value: Any) -> Iterator[tuple[str, Any]]:
    """The tensors of an answer. One alone is `output`, and others are named by their keys or their places."""
    value = value._asdict() if hasattr(value, "_asdict") else value
    if isinstance(value, Mapping):
        for key, each in value.items():
            yield from _named(f"{name}_{key}".removeprefix("_"), each)
    elif isinstance(value, list | tuple):
        for place, each in enumerate(value):
            yield from _named(f"{name or 'output'}_{place}", each)
    elif hasattr(value, "shape"):
        yield name or "output", value
    elif value is not None:
        raise ContractError(f"its answer has a {type(value).__name__}, which is no tensor; call it in a model.py")


def _array(tensor: Any) -> Any:
    return (tensor.float() if _datatype(tensor.dtype) == "FP32" else tensor).detach().cpu().numpy()


def _made_up(random: np.random.Generator, shape: Sequence[int], dtype: Any) -> Any:
    """Whole numbers may be ids or masks, so they are 0 or 1."""
    is_whole = np.dtype(dtype).kind in "iub"
    return np.asarray(random.random(shape) < 0.8 if is_whole else random.normal(size=shape)).astype(dtype)
