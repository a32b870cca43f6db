"""Which requests share a batch, and that each gets its own answer back."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from corkage import Tensor
from corkage.config.kind_settings import DynamicBatching
from corkage.errors import InferenceFailed, LoadError, TooLarge
from corkage.scheduling.batching import BatchPolicy, Size, join_parts
from corkage.scheduling.rows import merge_rows, split_rows
from corkage.tensors.element_types import BY_DATATYPE
from corkage.tensors.ports import Port, Ports
from corkage.tensors.shapes import PartialShape

PADDING = {"inputs": {"ids": -7, "mask": 0}, "trim": ["ids"]}
SIZES = st.builds(Size, rows=st.integers(1, 4), length=st.integers(1, 90), key=st.integers(0, 2))


def ports(**shapes):
    return Ports(
        Port(index, name, BY_DATATYPE["INT64"], PartialShape.of(shape))
        for index, (name, shape) in enumerate(shapes.items())
    )


def policy(inputs=None, **settings):
    inputs = inputs or ports(ids=[-1, -1], mask=[-1, -1])
    return BatchPolicy(DynamicBatching(**settings), inputs, ports(ids=[-1, -1], total=[-1, 1], rest=[-1, -1]))


def request(rows, length, mask_length=None):
    ids = np.arange(rows * length).reshape(rows, length) + 100 * length
    return [Tensor("ids", ids), Tensor("mask", np.ones((rows, mask_length or length), np.int64))]


def run(inputs):
    ids, mask = (tensor.array for tensor in inputs)
    return [Tensor("ids", ids), Tensor("total", (ids * mask).sum(axis=1, keepdims=True))]


@given(st.lists(st.integers(1, 300)), st.integers(1, 40), st.integers(1, 600))
def test_packed_batches_keep_to_the_limits_and_waste_little(lengths, most_rows, most_elements):
    lengths.sort(reverse=True)
    batches = policy(max_batch_size=most_rows, padding=PADDING, max_batch_elements=most_elements).pack(lengths)
    assert sum(batches) == len(lengths)
    for rows in batches:
        batch, lengths = lengths[:rows], lengths[rows:]
        assert 0 < rows <= most_rows
        assert rows == 1 or rows * batch[0] <= most_elements
        assert rows * batch[0] - sum(batch) <= max(32, most_elements / 16)


def test_packing_fills_a_batch_with_rows_of_about_one_length():
    assert policy(padding=PADDING, max_batch_elements=200).pack([300, 90, 88, 80, 10, 10, 9]) == [1, 2, 1, 3]


def contents(tensors):
    return [(tensor.name, tensor.shape, bytes(tensor)) for tensor in tensors]


@given(st.lists(SIZES, min_size=1, max_size=40))
def test_a_batch_holds_the_oldest_and_keeps_every_limit(waiting):
    positions, _ = policy(max_batch_size=8, padding=PADDING, max_batch_elements=640).choose(waiting)
    batch = [waiting[position] for position in positions]
    rows, longest = sum(each.rows for each in batch), max(each.length for each in batch)
    assert (positions[0], positions) == (0, sorted(set(positions)))
    assert {each.key for each in batch} == {waiting[0].key}
    assert rows <= 8
    assert rows * longest <= 640
    assert rows * longest - sum(each.rows * each.length for each in batch) <= 40


def test_the_nearest_lengths_are_taken_until_padding_costs_more_than_a_run():
    waiting = [Size(1, length) for length in (20, 4, 200, 22, 19, 5, 24)]
    assert policy(padding=PADDING).choose(waiting) == ([0, 3, 4, 5, 6], False)
    assert policy(padding=PADDING, max_batch_elements=70).choose(waiting) == ([0, 3, 4], True)


def test_the_oldest_waits_for_company_only_until_another_shape_has_a_full_batch():
    delayed, waiting = policy(max_batch_size=3, max_queue_delay_microseconds=1), [Size(1, key=key) for key in "abcb"]
    assert delayed.choose(waiting) == ([0], False)
    assert delayed.choose([*waiting, Size(1, key="b")]) == ([0], True)


def test_the_look_ahead_is_bounded():
    waiting = iter([Size(1, key=index % 1000) for index in range(5000)])
    assert policy().choose(waiting) == ([0], True)
    assert len(list(waiting)) == 5000 - 256


@given(st.lists(st.tuples(st.integers(1, 3), st.integers(1, 9)), min_size=1, max_size=5))
def test_each_request_in_a_padded_batch_gets_what_it_would_alone(shapes):
    padded, requests = policy(padding=PADDING), [request(*shape) for shape in shapes]
    sizes = list(map(padded.measure, requests))
    assert len({size.key for size in sizes}) == 1
    shares = padded.split(run(padded.merge(requests, sizes)), sizes)
    assert list(map(contents, shares)) == [contents(run(each)) for each in requests]


def test_each_input_is_padded_with_its_own_value():
    padded, requests = policy(padding=PADDING), [request(1, 1), request(1, 2)]
    ids, mask = padded.merge(requests, list(map(padded.measure, requests)))
    assert (ids.array.tolist(), mask.array.tolist()) == ([[100, -7], [200, 201]], [[1, 0], [1, 1]])


def test_padding_never_makes_a_faulty_request_valid():
    padded = policy(padding=PADDING)
    assert padded.measure(request(1, 3, mask_length=4)).length == padded.measure(request(1, 0)).length == 0
    assert padded.measure(request(1, 3, mask_length=4)).key != padded.measure(request(1, 4)).key

    without_mask = policy(padding={"inputs": {"ids": 0}})
    assert without_mask.measure(request(1, 3, mask_length=4)).key != without_mask.measure(request(1, 4)).key
    assert "does not list the input 'mask'" in without_mask.warnings[0]


@pytest.mark.parametrize(
    ("name", "width", "message"), [("rest", 5, "list it in trim"), ("ids", 4, "cannot trim 'ids'")]
)
def test_an_output_that_may_still_hold_padding_is_not_given(name, width, message):
    with pytest.raises(InferenceFailed, match=message):
        policy(padding=PADDING).split([Tensor(name, np.zeros((2, width), np.int64))], [Size(1, 3), Size(1, 5)])


@pytest.mark.parametrize(
    ("padding", "message"),
    [
        ({"inputs": {"idz": 0}}, "no input 'idz', only ids, mask"),
        ({"inputs": {"ids": 0}, "trim": ["y"]}, "no output 'y'"),
        ({"inputs": {"ids": 0}, "axis": 2}, r"axis 2 of any size, but the input 'ids' is INT64 \(-1,-1\)"),
        ({"inputs": {"ids": 0}, "trim": ["total"]}, "the output 'total'"),
        ({"inputs": {"ids": 0.5}}, "0.5 does not fit INT64"),
        ({"inputs": {"ids": 2**70}}, "'ids' cannot be padded"),
    ],
)
def test_padding_that_does_not_suit_the_ports_is_refused(padding, message):
    with pytest.raises(LoadError, match=message):
        policy(padding=padding)


@given(st.integers(1, 200), st.integers(1, 30))
def test_the_parts_of_a_large_request_fit_and_join_to_its_answer(rows, length):
    limited, inputs = policy(max_batch_size=7, padding=PADDING, max_batch_elements=24), request(rows, length)
    parts = limited.part_rows(limited.measure(inputs))
    assert max(parts) - min(parts) <= 1
    assert max(parts) <= max(1, min(7, 24 // length))
    answers = [run(part)[:: -1 if index % 2 else 1] for index, part in enumerate(split_rows(inputs, parts))]
    assert contents(join_parts(answers, parts)) == contents(run(inputs))


@pytest.mark.parametrize("shapes", [[(2, 3), (2, 4)], [(1, 3), (1, 3)], [(), ()]])
def test_parts_whose_answers_do_not_line_up_are_not_joined(shapes):
    with pytest.raises(InferenceFailed, match="cannot be joined"):
        join_parts([[Tensor("y", np.zeros(shape))] for shape in shapes], [2, 2])


def test_the_number_of_parts_is_limited():
    with pytest.raises(TooLarge, match="at most 2097152, which is 65536 batches"):
        policy().part_rows(Size(2**40))


@given(st.lists(st.lists(st.tuples(st.binary(max_size=5), st.binary(max_size=5)), max_size=3), min_size=1, max_size=4))
def test_rows_of_strings_come_out_of_a_batch_as_they_went_in(requests):
    tensors = [Tensor.from_elements("x", [text for row in rows for text in row], (len(rows), 2)) for rows in requests]
    counts = list(map(len, requests))
    shares = split_rows(merge_rows([[tensor] for tensor in tensors]), counts)
    assert [contents(share) for share in shares] == [contents([each]) for each in tensors]


@pytest.mark.parametrize(("waiting", "delay", "taken"), [(1, 0, 1), (3, 0, 1), (6, 0, 3), (20, 0, 4), (3, 1000, 3)])
def test_a_batch_leaves_other_streams_their_share(waiting, delay, taken):
    settings = DynamicBatching(max_batch_size=4, max_queue_delay_microseconds=delay)
    assert BatchPolicy(settings, Ports(), Ports(), streams=2).choose([Size(1)] * waiting).positions == [*range(taken)]
