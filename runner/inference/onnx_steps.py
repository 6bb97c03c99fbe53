"""The runner's preparation of an image for evaluation, as an ONNX graph from `image` to `pixels`."""

from typing import Any

import numpy as np

from runner.data.preprocessing import LONGEST_STRIP, Preprocessing

OPSET = 18  # This is the first with antialiasing.
_MODES = {"bilinear": 'mode = "linear", antialias = 1', "bicubic": 'mode = "cubic", antialias = 1'}
_NEAREST = 'mode = "nearest", nearest_mode = "round_prefer_ceil"'

# From `image`, it gives `kept`: the middle of a thin strip, which is all that the runner enlarges.
_SHORTENED = """full_shape = Shape<end = 2>(image)  full = Cast<to = 11>(full_shape)  thin = ReduceMin(full)
    most = Mul(thin, strip)  length = Min(full, most)  over = Sub(full, length)  each = Div(over, two)
    begin = Round(each)  end = Add(begin, length)  begins = Cast<to = 7>(begin)  stops = Cast<to = 7>(end)
    kept = Slice(image, begins, stops)"""
# From `size`, each gives `wanted`, the height and width to resize to. They round as torchvision and the runner do.
_WANTED = {
    "crop": "exact = Mul(size, side)  shrunk = Div(exact, shorter)  wanted = Floor(shrunk)",
    "squash": "wanted = Mul(side, ones)",
    "pad": "exact = Mul(size, side)  shrunk = Div(exact, longer)  near = Round(shrunk)  wanted = Max(near, ones)",
    "keep": """by_shorter = Div(side, shorter)  by_longer = Div(limit, longer)  scale = Min(by_shorter, by_longer)
        shrunk = Mul(size, scale)  near = Round(shrunk)  wanted = Max(near, ones)""",
}
# From `resized`, each gives `fitted`.
_FITTED = {
    "crop": """spare = Sub(wanted, crop)  half = Div(spare, two)  corner = Round(half)  far = Add(corner, crop)
        starts = Cast<to = 7>(corner)  ends = Cast<to = 7>(far)  fitted = Slice(resized, starts, ends, sides)""",
    "pad": """spare = Sub(crop, wanted)  half = Div(spare, two)  before = Floor(half)  after = Sub(spare, before)
        borders = Concat<axis = 0>(before, after)  pads = Cast<to = 7>(borders)  less = Sub(resized, fill)
        padded = Pad(less, pads, black, sides)  fitted = Add(padded, fill)""",
}


def preparing(prep: Preprocessing, shape: tuple[int, int] | None = None) -> Any:
    """With a `shape`, the graph takes only images of that height and width."""
    import onnx

    prep = prep.before_model()
    how, mode, mean, std = "keep" if prep.keeps_shape else prep.resize, prep.interpolation, prep.mean, prep.std
    grey = "weighed = Mul(planes, greys)  summed = ReduceSum(weighed, second)  coloured = Round(summed)"
    height, width = shape or ("height", "width")
    may_be_strip = how == "crop" and (shape is None or max(shape) > LONGEST_STRIP * min(shape))
    model = onnx.parser.parse_model(f"""
        <ir_version: 8, opset_import: ["" : {OPSET}]>
        preparing (uint8[{height}, {width}, 3] image) => (float[1, {prep.channels}, ?, ?] pixels) {{
            {_SHORTENED if may_be_strip else "kept = Identity(image)"}
            floats = Cast<to = 1>(kept)  turned = Transpose<perm = [2, 0, 1]>(floats)
            planes = Unsqueeze(turned, first)
            {grey if prep.channels == 1 else "coloured = Identity(planes)"}
            shape = Shape<end = 2>(kept)  size = Cast<to = 11>(shape)
            shorter = ReduceMin(size)  longer = ReduceMax(size)
            {_WANTED[how]}
            whole = Cast<to = 7>(wanted)  leading = Shape<end = 2>(coloured)  target = Concat<axis = 0>(leading, whole)
            # torchvision resizes uint8 across and then down, and rounds after each.
            tall = Shape<end = 3>(coloured)  wide = Gather(whole, second)  halfway = Concat<axis = 0>(tall, wide)
            {_resizing("coloured", "halfway", "across", mode)}
            {_resizing("across", "target", "resized", mode)}
            {_FITTED.get(how, "fitted = Identity(resized)")}
            scaled = Mul(fitted, gain)  pixels = Add(scaled, offset)
        }}""")

    def by_channel(values: Any) -> np.ndarray:
        return np.asarray(values, np.float32).reshape(1, -1, 1, 1)

    numbers = {"side": prep.eval_resize or prep.size, "limit": prep.max_size, "crop": prep.eval_size}
    numbers |= {"two": 2, "strip": LONGEST_STRIP}
    constants = {name: np.array(value or 0, np.float64) for name, value in numbers.items()}
    constants |= {"ones": np.ones(2), "black": np.array(0, np.float32), "white": np.array(255, np.float32)}
    axes = {"first": [0], "second": [1], "sides": [2, 3]}
    constants |= {name: np.array(value, np.int64) for name, value in axes.items()}
    constants |= {"greys": by_channel([0.299, 0.587, 0.114]), "fill": by_channel([round(255 * one) for one in mean])}
    constants |= {"gain": by_channel(1 / (255 * np.array(std))), "offset": by_channel(-np.array(mean) / std)}
    used = {name for node in model.graph.node for name in node.input}
    for name in sorted(used & constants.keys()):
        model.graph.initializer.append(onnx.numpy_helper.from_array(constants[name], name))
    return model


def _resizing(source: str, size: str, result: str, mode: str) -> str:
    options = f"{_MODES.get(mode, _NEAREST)}, cubic_coeff_a = -0.5, exclude_outside = {int(mode in _MODES)}"
    return f"""{result}_smooth = Resize<{options}>({source}, , , {size})
        {result}_whole = Round({result}_smooth)  {result} = Clip({result}_whole, black, white)"""
