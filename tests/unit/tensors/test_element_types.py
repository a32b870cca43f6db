import pickle

import pytest

from corkage.tensors.element_types import ELEMENT_TYPES, ElementType


@pytest.mark.parametrize("name", ELEMENT_TYPES)
def test_a_known_type_arrives_from_another_process_as_the_same_object(name):
    assert pickle.loads(pickle.dumps(ELEMENT_TYPES[name])) is ELEMENT_TYPES[name]


@pytest.mark.parametrize("datatype", ["POINT", "f32"])
def test_a_handlers_own_type_arrives_unchanged(datatype):
    own = ElementType(datatype, 0, datatype)
    assert pickle.loads(pickle.dumps(own)) == own
