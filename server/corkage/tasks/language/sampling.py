"""What a request may choose about its answer, and what that comes to in openvino-genai's terms."""

from collections.abc import Collection
from dataclasses import dataclass
from typing import Any

from corkage.errors import InvalidField, LoadError
from corkage.tasks.genai.messages import COUNTING_PENALTIES

# Dividing by less overflows, and the library then picks any token at all.
_LEAST_TEMPERATURE = 1e-5
_LARGEST_MIN_P = 1 - 1e-6
_EVERY_TOKEN = 2**64 - 1
# These are OVMS's values where neither the request nor the model's files have one.
_DEFAULTS = {"temperature": 1.0, "top_p": 1.0, "top_k": 40, "min_p": 0.0, "repetition_penalty": 1.0}
_NO_PENALTIES = {"repetition_penalty": 1.0, "frequency_penalty": 0.0, "presence_penalty": 0.0}
_NO_BEAMS = "it cannot be combined with best_of at a temperature of 0, which searches beams"
_OTHER_KIND = {
    "frequency": "this model is loaded for repetition_penalty; use that, or set the model's penalties",
    "repetition": "this model is loaded for OpenAI's two penalties; use those, or set the model's penalties",
}


@dataclass(frozen=True, slots=True)
class Options:
    """None leaves a value to the model's files."""

    max_tokens: int | None = None
    temperature: float | None = None
    top_p: float | None = None
    top_k: int | None = None
    min_p: float | None = None
    repetition_penalty: float | None = None
    frequency_penalty: float | None = None
    presence_penalty: float | None = None
    length_penalty: float | None = None
    seed: int | None = None
    n: int = 1
    # The best `n` of this many answers are kept. They are sampled, or with a temperature of 0 searched as beams.
    best_of: int = 1
    stop: Collection[str] = ()
    include_stop_str_in_output: bool = False
    ignore_eos: bool = False
    skip_special_tokens: bool = True
    wants_log_probabilities: bool = False
    echo: bool = False


def penalties_for(of_model: dict[str, Any]) -> str | None:
    """The setting `penalties` that a model's own defaults need, if they need one."""
    kinds = {_kind_of(key): key for key, neutral in _NO_PENALTIES.items() if of_model.get(key, neutral) != neutral}
    if len(kinds) > 1:
        both = " and ".join(kinds.values())
        raise LoadError(f"its files set {both}, which the engine cannot apply together; choose one with penalties")
    return next(iter(kinds), None)


def _kind_of(penalty: str) -> str:
    return "frequency" if penalty in COUNTING_PENALTIES else "repetition"


def sampling_config(options: Options, of_model: dict[str, Any], penalties: str) -> dict[str, Any]:
    """Everything but the seed. It raises InvalidField for what the library would get wrong or silently pass over."""
    given = {key: value for key in (*_DEFAULTS, *_NO_PENALTIES) if (value := getattr(options, key)) is not None}
    chosen = _DEFAULTS | _NO_PENALTIES | of_model | given
    is_greedy = min(chosen["temperature"], chosen["top_p"]) < _LEAST_TEMPERATURE
    searches_beams = is_greedy and options.best_of > 1
    config: dict[str, Any] = {
        "ignore_eos": options.ignore_eos,
        "logprobs": int(options.wants_log_probabilities or options.best_of > 1),
        "do_sample": False,
    }
    for key, neutral in _NO_PENALTIES.items():
        kind = _kind_of(key)
        if given.get(key, neutral) != neutral and (searches_beams or kind != penalties):
            raise InvalidField.of(key, _NO_BEAMS if searches_beams else _OTHER_KIND[kind])
        config[key] = chosen[key] if kind == penalties and not searches_beams else neutral
    if searches_beams:
        length_penalty = 1.0 if options.length_penalty is None else options.length_penalty
        beams = {"num_beams": options.best_of, "num_return_sequences": options.n, "length_penalty": length_penalty}
        return config | beams
    if options.best_of > 1 and options.length_penalty not in (None, 1):
        raise InvalidField.of("length_penalty", "it is for beams, which need a temperature of 0")
    if is_greedy:
        return config
    return config | {
        "do_sample": True,
        "temperature": chosen["temperature"],
        "top_p": chosen["top_p"],
        "top_k": chosen["top_k"] if chosen["top_k"] > 0 else _EVERY_TOKEN,
        "min_p": min(chosen["min_p"], _LARGEST_MIN_P),
    }


def picks_the_likeliest(config: dict[str, Any]) -> bool:
    is_penalised = any(config[key] != neutral for key, neutral in _NO_PENALTIES.items())
    return not (config["do_sample"] or is_penalised or "num_beams" in config)
