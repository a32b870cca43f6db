import pytest

from corkage_client._errors import NotFound, Unavailable, code_of
from corkage_client.transports import error_for


@pytest.mark.parametrize(
    ("text", "sent", "code"),
    [
        ("Any words at all", "queue_full", "queue_full"),
        ("Exceeds maximum queue size", "overloaded", "overloaded"),
        ("Exceeds maximum queue size", None, "queue_full"),
        ("Any words at all", None, None),
    ],
)
def test_the_text_counts_only_where_a_server_sends_no_code(text, sent, code):
    assert code_of(error_for(503, text, sent)) == code


def test_a_404_is_unavailable_only_for_a_model_that_is_not_loaded():
    assert type(error_for(404, "Any words", "not_loaded")) is Unavailable
    assert type(error_for(404, "'is not loaded yet' is not found", "not_found")) is NotFound
