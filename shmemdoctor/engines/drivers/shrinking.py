"""Cuts a model's config down to the first layers that hold one of each kind. No width changes.

    num_hidden_layers 61, first_k_dense_replace 3     dense dense dense sparse
    num_hidden_layers 48, full_attention_interval 4   linear linear linear full

Each key that may tell layers apart gives every layer a mark, and layers with the same marks are of one kind. A key is
known by its shape and by the words in its name, and in doubt it counts, since a kind that is dropped is a false pass.
The layers that are kept keep their numbers, so periods, thresholds and the names of modules stay true.
"""

import re
from collections.abc import Iterator, Sequence
from typing import Any

Config = dict[str, Any]
_COUNT = re.compile(r"(n|num)_((hidden|encoder|decoder)_)?layers?|(encoder|decoder)_layers|depth|layers")
_KINDS = ("layer_types", "layers_block_type")
_SHARED = "num_kv_shared_layers"
_OF_LAYERS = re.compile(r"layer|first_k|block.*_ind|attn_i[nd]|_indexes|_idxs")
_PERIOD = re.compile(r"interval|freq$|period|pattern|every|sparse_step|layer_step|group_size")
_OF_OTHER_THINGS = re.compile(
    r"norm|drop|token|_size_per_|nextn|mtp|time_step|layer_offset|^mm_|^rope_(scaling|parameters)$"
)
_NOT_BY_LAYER = re.compile(r"architectures|token|mtp|_factor$|section|^conv_|quant")
_SIZES = re.compile(r"_sizes?$(?<!intermediate_size)")
_MOST_AXES = 4  # a longer list of sizes is not an image's or a patch's
# The outputs of these layers are joined, so the length of the list is a width.
_TAPS = re.compile(r"feature|select|deepstack|intermediate_layers|out_ind|hook|extract|target|cat_|vit_layers")
_TOWER = re.compile(r"vis|image|audio|speech")
_SELECTOR = re.compile(r"[\[\]()|?:*+\\d-]*\d[\d\[\]()|?:*+\\d-]*")


def shrunk(config: Config, least: int, quantization: object = None) -> Config:
    """Keeps at least `least` layers of each stack. `quantization` is what other files say of that."""
    names = list(_texts([quantization, config.get("quantization_config"), config.get("compression_config")]))
    try:
        return _shrunk(config, least, names, is_tower=False)
    except (TypeError, LookupError):  # a key does not hold what its name says, so no layer is known to be spare
        return config


def layers_in(config: Config) -> int:
    """Returns the depth of the main stack, or 0 if the config does not say."""
    parts = (part for key, part in config.items() if isinstance(part, dict) and not _TOWER.search(key))
    return max(_counts(config).values(), default=0) or max(map(layers_in, parts), default=0)


def _shrunk(config: Config, least: int, names: Sequence[str], *, is_tower: bool) -> Config:
    taps = [_numbers(value) for key, value in _entries(config, whole=True) if _TAPS.search(key) and _is_of_layers(key)]
    least = max([least, *(len(tap) + 1 for tap in taps)])  # each tap may feed one of the text's layers
    least_of_tower = max([least, *(abs(index) + 1 for tap in taps for index in tap)])
    result = dict(config)
    for key, part in config.items():
        if isinstance(part, dict) and "quant" not in key and layers_in(part) | any(map(_has_stack, part.values())):
            is_its_tower = is_tower or bool(_TOWER.search(key))
            result[key] = _shrunk(part, least_of_tower if is_its_tower else least, names, is_tower=is_its_tower)
    counts = _counts(config)
    if not counts:
        return result
    names = [name for name in names if bool(_TOWER.search(name)) == is_tower]
    if len(set(counts.values())) > 1 or not config.get(_SHARED):
        first = max(least, *(_span(_kinds(config, total, names)) for total in counts.values()))
        for total in sorted(set(counts.values())):
            result = _with_layers(result, total, range(min(first, total)))
        return result
    return _with_shared_layers(result, max(counts.values()), least, names)


def _with_shared_layers(config: Config, total: int, least: int, names: Sequence[str]) -> Config:
    """The last layers use the keys and values of earlier ones, so some are kept from each end."""
    if not any(key in config for key in _KINDS) or any(_selections(names, total)):
        return config  # the last layers cannot be given other numbers
    kinds, own = _kinds(config, total, names), total - config[_SHARED]
    first, last = min(own, max(least, _span(kinds[:own]))), _span(kinds[own:][::-1])
    return {**_with_layers(config, total, [*range(first), *range(total - last, total)]), _SHARED: last}


def _has_stack(value: object) -> bool:
    return isinstance(value, dict) and bool(layers_in(value))


def _counts(config: Config) -> dict[str, int]:
    counts = {key: value for key, value in config.items() if _COUNT.fullmatch(key) and type(value) is int and value > 0}
    return counts or {key: len(config[key]) for key in _KINDS if isinstance(config.get(key), list) and config[key]}


def _entries(config: Config, *, whole: bool = False) -> Iterator[tuple[str, Any]]:
    """Yields those of the config and of its tables, but without `whole` not those of another stack."""
    for key, value in config.items():
        yield key, value
        if _is_table(key, value) and (whole or not _has_stack(value)):
            yield from _entries(value, whole=whole)


def _is_table(key: str, value: object) -> bool:
    return isinstance(value, dict) and not re.search(r"quant|compression|label|^rope_", key)


def _is_of_layers(key: str) -> bool:
    return bool(_OF_LAYERS.search(key) or key.endswith("_indices"))


def _span(kinds: Sequence[object]) -> int:
    """Returns the length of the shortest start that has every kind."""
    return max((kinds.index(kind) + 1 for kind in kinds), default=0)


def _kinds(config: Config, total: int, names: Sequence[str]) -> list[tuple[object, ...]]:
    layers = range(total)
    marks: list[Sequence[object]] = [[layer == 0 for layer in layers]]  # the first has no residual to add
    marks += _selections(names, total)
    for key, value in _entries(config):
        if _is_by_layer(key, value, total, config):
            marks.append(value[:total] if key != "kv_source_layers" else [value[one] == one for one in layers])
        elif _is_by_number(key, value):
            marks.append([value.get(str(layer), value.get(f"{layer:02}")) for layer in layers])
        elif indices := _indices(key, value):
            start = _first_number(config, total)
            marks.append([layer + start in indices and (layer if _TAPS.search(key) else -1) for layer in layers])
        elif type(value) is int and 0 < value < total and _may_count(key, config):
            if _PERIOD.search(key):
                marks.append([layer % value for layer in layers])
            elif _OF_LAYERS.search(key):
                marks.append([layer < value + ("_end" in key) for layer in layers])
        elif isinstance(value, (str, list)) and re.search(r"pattern|block_types", key) and 0 < len(value) < total:
            marks.append([layer % len(value) for layer in layers])
    return list(zip(*marks, strict=True))


def _may_count(key: str, config: Config) -> bool:
    if key == "max_window_layers":
        return bool(config.get("use_sliding_window", True))
    return not (_COUNT.fullmatch(key) or _OF_OTHER_THINGS.search(key) or key == _SHARED)


def _is_by_layer(key: str, value: Any, total: int, config: Config) -> bool:
    """Tells whether it has an item for each layer, and perhaps for those that predict further tokens."""
    if not (isinstance(value, list) or (isinstance(value, str) and "pattern" in key)) or _NOT_BY_LAYER.search(key):
        return False
    if _SIZES.search(key) and len(value) <= _MOST_AXES:
        return False
    if _indices(key, value) and len(set(value)) == len(value) and key != "kv_source_layers":
        return False  # it names every layer
    return len(value) in (total, total + (config.get("num_nextn_predict_layers") or 0))


def _is_by_number(key: str, value: object) -> bool:
    return "layer" in key and isinstance(value, dict) and all(name.isdecimal() for name in value)


def _indices(key: str, value: object) -> list[int]:
    """Returns the numbers of the layers that it names."""
    if isinstance(value, str) and re.fullmatch(r"\d+(,\d+)+", value):
        value = [int(number) for number in value.split(",")]
    return _numbers(value) if isinstance(value, list) and _is_of_layers(key) and "mtp" not in key else []


def _numbers(value: object) -> list[int]:
    items: list[Any] = value if isinstance(value, list) else [value]
    return items if all(type(item) is int for item in items) else []


def _first_number(config: Config, total: int) -> int:
    """Some lists count the layers from 1."""
    numbers = {number for key, value in _entries(config) for number in _indices(key, value)}
    return int(numbers == set(range(1, total + 1)))


def _texts(value: object) -> Iterator[str]:
    if isinstance(value, str):
        yield value
    elif isinstance(value, (list, dict)):
        for item in value.items() if isinstance(value, dict) else value:
            if isinstance(item, tuple) and re.search(r"\d", item[0]):
                yield f"{item[0]}.{item[1]}"  # a module, with how it is quantized
            else:
                yield from _texts(item[1] if isinstance(item, tuple) else item)


def _selections(names: Sequence[str], total: int) -> Iterator[list[bool]]:
    """Yields which layers each module is named for, as in `layers.3.mlp.gate` or `re:.*\\.(0|1)\\.mlp`."""
    chosen: dict[tuple[str, ...], set[str]] = {}
    for name in names:
        parts = re.split(r"\\?\.", name.removesuffix("*"))
        place = next((place for place, part in enumerate(parts) if _SELECTOR.fullmatch(part)), 0)
        if place and parts[0] != "mtp":
            chosen.setdefault((*parts[:place], *parts[place + 1 :]), set()).add(parts[place])
    for selectors in set(map(frozenset, chosen.values())):
        try:
            yield [bool(re.fullmatch("|".join(selectors), str(layer))) for layer in range(total)]
        except re.error:
            yield [layer == total - 1 for layer in range(total)]  # which keeps them all


def _with_layers(config: Config, total: int, kept: Sequence[int], stack: Config | None = None) -> Config:
    """Keeps these of the `total` layers. `stack` is the config that this one is a table of."""
    if len(kept) == total:
        return config
    stack, result = stack or config, dict(config)
    start = _first_number(stack, total)
    places = {layer: place for place, layer in enumerate(kept)}
    for key, value in config.items():
        if _COUNT.fullmatch(key) and value == total:
            result[key] = len(kept)
        elif _is_by_layer(key, value, total, stack):
            items = [*(value[layer] for layer in kept), *value[total:]]
            result[key] = "".join(items) if isinstance(value, str) else items
        elif _is_by_number(key, value):
            result[key] = {str(places[int(layer)]): item for layer, item in value.items() if int(layer) in places}
        elif (indices := _indices(key, value)) and not _TAPS.search(key):
            left = [places[index - start] + start for index in indices if index - start in places]
            result[key] = ",".join(map(str, left)) if isinstance(value, str) else left
        elif _is_table(key, value) and not _has_stack(value):
            result[key] = _with_layers(value, total, kept, stack)
    return result
