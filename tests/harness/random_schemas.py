"""Random JSON schemas and regular expressions, each with something that fits it."""

import json
import re

CHARACTERS = (
    "abcxyzABZ019 _-.@/:,{}[]()*+?^$|\"\\'\n\t\r\x00\x1f\x7f\x80\xa0éÿĀ߿ࠀ酒한\u2028\ud7ff\ue000\uffff𐀀🍷\U0010ffff"
)
NAMES = ["a", "ab", "abc", "b", "name", "names", "", "a b", 'q"', "\\", "é", "a/b", "~", "type", "$ref", "x\n", "0"]
NUMBERS = [0.75, -0.12, 0.25, -0.5, 179.1234567, 5e-05, -1.5e-300, 1e22, 6.02e23, 1.0, 100.0, 0.1]
FORMATS = {
    "date": ["2024-02-29", "0001-12-31"],
    "time": ["23:59:60Z", "08:30:06.283185+05:30"],
    "date-time": ["1963-06-19t08:30:06z", "2020-10-01T23:00:00.5-08:00"],
    "duration": ["P4DT12H30M5S", "P2W"],
    "email": ["a.b+c@example.org", '"a b"@example.org'],
    "ipv4": ["192.0.2.255"],
    "ipv6": ["::ffff:192.0.2.1", "2001:DB8::"],
    "uri": ["https://example.org/a?b=%20#c", "urn:x-y:1", "a+b.c:"],
    "uuid": ["123e4567-E89B-12d3-a456-426614174000"],
    "hostname": ["example.org"],
    "unheard-of": ["?"],
}
_CLASSES = [r"\d", r"\D", r"\w", r"\W", r"\S", "[a-y]", "[^a-y]", r"[^\d,]", r"[\w.-]", r"[\x00-\u00ff]", "[é-🍷]"]


def text_of(random, most=6):
    return "".join(random.choices(CHARACTERS, k=random.randint(0, most)))


def pattern_with_match(random, depth=3):
    """An expression, and a function that gives a text which it matches as a whole."""
    kind = random.choice(["literal", "class", "special"] + ["row", "row", "choice", "repeat", "repeat"] * bool(depth))
    if kind == "literal":
        text = text_of(random, 2) + random.choice(CHARACTERS)
        return re.sub(r"[][(){}|\\^$.*+?]", r"\\\g<0>", text), lambda: text
    if kind == "class":
        source = random.choice(_CLASSES)
        members = [each for each in CHARACTERS if re.fullmatch(source, each, re.ASCII)]
        members = [each for each in members if source != r"\S" or not each.isspace()]
        return source, lambda: random.choice(members)
    if kind == "special":
        source, fitting = random.choice([(".", 'a"\\酒'), (r"\s", " \n\xa0\u2028"), (r"\p{L}", "aé酒"), (r"\t", "\t")])
        return source, lambda: random.choice(fitting)
    parts = [pattern_with_match(random, depth - 1) for _ in range(random.randint(2, 3))]
    sources, samplers = zip(*parts, strict=True)
    if kind == "row":
        return "".join(sources), lambda: "".join(each() for each in samplers)
    if kind == "choice":
        return f"({'|'.join(sources)})", lambda: random.choice(samplers)()
    counts = [("*", 0, 3), ("+?", 1, 3), ("?", 0, 1), ("{2}", 2, 2), ("{2,}", 2, 4), ("{0,3}", 0, 3), ("{1,40}", 1, 4)]
    sign, least, most = random.choice(counts)
    return f"(?:{sources[0]}){sign}", lambda: "".join(samplers[0]() for _ in range(random.randint(least, most)))


def schema_with_value(random):
    """An object's members are in an order in which a grammar has to allow them."""
    maker = _Maker(random)
    schema, value = maker.pair(3)
    return (schema if isinstance(schema, dict) else {}) | {"$defs": maker.definitions}, value


def spelled(random, value):
    style = random.choice([{}, {"separators": (",", ":")}, {"indent": 2}, {"indent": "\t"}])
    return json.dumps(value, ensure_ascii=False, **style)


class _Maker:
    def __init__(self, random):
        self.random, self.definitions = random, {}

    def pair(self, depth):
        makers = [self._integer, self._number, self._string, self._string, self._word]
        schema, value = self.random.choice(makers + [self._array, self._object, self._object] * min(depth, 2))(depth)
        for _ in range(self.random.choice([0, 0, 1, 1, 2])):
            schema = self._disguised(schema, value, depth)
        return schema, value

    def _some(self, **keywords):
        return {name: each for name, each in keywords.items() if self.random.random() < 0.4}

    def _gap(self):
        return self.random.choice([0, 0, 1, 2, 9, 100, 12345, 10**20])

    def _integer(self, _):
        value = self.random.choice([1, -1]) * self.random.randint(0, 10 ** self.random.choice([0, 1, 2, 4, 16, 30]))
        half = 0.5 if abs(value) < 1000 and self.random.random() < 0.3 else 1
        bounds = {"minimum": value - self._gap(), "exclusiveMinimum": value - self._gap() - half}
        bounds |= {"maximum": value + self._gap(), "exclusiveMaximum": value + self._gap() + half}
        return {"type": self.random.choice(["integer", "integer", "number"])} | self._some(
            **bounds, multipleOf=1
        ), value

    def _number(self, _):
        value = self.random.choice(NUMBERS)
        low, high = (self.random.choice([value, end(0, 2 * value), far]) for end, far in ((min, -180), (max, 1e300)))
        bounds = self._some(minimum=low, maximum=high, exclusiveMinimum=0 if value > 0 else -90)
        return {"type": "number"} | bounds, value

    def _string(self, _):
        schema, value, chance = {"type": "string"}, text_of(self.random), self.random.random()
        if chance < 0.5:
            source, sample = pattern_with_match(self.random, 2)
            # Beside a look ahead, the check takes letters and digits of every script for \w and \d.
            start, before = self.random.choice([("^", ""), ("", value), ("^" if "\\" in source else "^(?!never)", "")])
            end, after = self.random.choice([("$", ""), ("", text_of(self.random))])
            schema["pattern"], value = start + source + end, before + sample() + after
        elif chance < 0.7:
            schema["format"] = name = self.random.choice(list(FORMATS))
            value = self.random.choice(FORMATS[name])
        return schema | self._some(
            minLength=max(0, len(value) - self._gap()), maxLength=len(value) + self._gap() % 999
        ), value

    def _word(self, _):
        value = self.random.choice([True, False, None])
        return {"type": "null" if value is None else "boolean"}, value

    def _array(self, depth):
        listed, rest = ([self.pair(depth - 1) for _ in range(self.random.randint(0, 2))] for _ in range(2))
        value = [each for _, each in listed + rest * self.random.choice([1, 1, 2])]
        items = {"anyOf": [each for each, _ in rest]} if rest[1:] else rest[0][0] if rest else False
        unwritten = [{"type": "null"}] * (not rest and self.random.randint(0, 1))
        prefix = [each for each, _ in listed] + unwritten
        counts = self._some(minItems=max(0, len(value) - self._gap()), maxItems=len(value) + self._gap() % 999)
        schema = {"type": "array"} | counts | self._some(items=items, contains=True, minContains=0)
        schema |= {"minContains": 0} if "contains" in schema else {}
        return schema | ({"prefixItems": prefix} if prefix else {}), value

    def _object(self, depth):
        names = self.random.sample(NAMES, self.random.choice([1, 2, 3, 4, 8]))
        pairs = {name: self.pair(self.random.randint(0, depth - 1)) for name in names}
        roles = {name: self.random.choice(["required", "required", "optional", "absent", "other"]) for name in names}
        required, others = ([name for name in names if roles[name] == role] for role in ("required", "other"))
        order = required + others
        for name in (name for name in names if roles[name] == "optional"):
            earlier = [order.index(each) + 1 for each in required if names.index(each) < names.index(name)]
            order.insert(self.random.randint(max(earlier, default=0), len(order)), name)
        if len(names) > 4:
            order = [name for name in names if roles[name] in ("required", "optional")] + others
        named = {name: pairs[name][0] for name in names if name not in others}
        schema = {"type": "object", "properties": named, "required": required}
        of_others = {"anyOf": [pairs[name][0] for name in others]} if others else False
        by_pattern = {
            "patternProperties": {f"^{re.escape(name)}$": pairs[name][0] for name in others if name.isalnum()}
        }
        schema |= self.random.choice(
            [{"additionalProperties": True} if others else {}, {"additionalProperties": of_others}, by_pattern]
        )
        if "patternProperties" in schema and all(map(str.isalnum, others)):
            schema["additionalProperties"] = False
        more = self._some(minProperties=len(order), maxProperties=len(order), propertyNames={"maxLength": 5})
        return schema | more, {name: pairs[name][1] for name in order}

    def _disguised(self, schema, value, depth):
        """Another schema that the value fits."""
        if not isinstance(schema, dict):
            return schema
        other, other_value = self.pair(max(0, depth - 2))
        # Each group has to stay together, since its keywords change each other's meaning.
        groups = [("properties", "required", "patternProperties", "additionalProperties"), ("prefixItems", "items")]
        groups += [("contains", "minContains"), ("if", "then", "else")]
        group_of = {name: group for group in groups for name in group}
        sides = {group_of.get(name, name): self.random.random() < 0.5 for name in schema}
        left, right = (
            {name: each for name, each in schema.items() if sides[group_of.get(name, name)] == side}
            for side in (True, False)
        )
        kind = self.random.choice(["any", "types", "const", "enum", "anyOf", "oneOf", "allOf", "$ref", "not", "if"])
        if kind == "$ref" and "$ref" not in left:
            self.definitions[f"a/b ~{(number := len(self.definitions))}"] = right
            return left | {"$ref": f"#/$defs/a~1b%20~0{number}"}
        if kind == "types" and isinstance(own := schema.get("type"), str):
            return schema | {"type": sorted({own, self.random.choice(["null", "string", "number", "object"])})}
        if kind == "oneOf" and "oneOf" not in left:
            return left | {"oneOf": [{"not": {"const": value}}, right]}
        choices = {
            "any": self.random.choice([True, {}, {name: each for name, each in schema.items() if name != "type"}]),
            "const": schema | {"const": value},
            "enum": schema | {"enum": [value] if other_value == value else [other_value, value]},
            "anyOf": {"anyOf": self.random.sample([schema, other], 2)},
            "not": schema | {"not": {"const": "never"}},
            "if": {"if": schema, "then": left, "else": False},
        }
        return choices.get(kind, {"allOf": [left, right]})
