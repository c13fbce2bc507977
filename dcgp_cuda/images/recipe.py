"""The default model, suited to the images' size and number."""


def default_layers(
    shape: tuple[int, int, int], count: int, inducing: int | None, channels: int | None
) -> str:
    """Shrink the image until it is small, then sum over what is left."""
    side = min(shape[1:])
    if side < 16:
        return "3:1:same,3:1:same" if side >= 3 else f"{side}:1"
    stride = 2 if side <= 64 else 4
    layers, side = [f"{2 * stride}:{stride}"], side // stride - 1
    while side > 8:
        layers.append("3:2")
        side = (side - 3) // 2 + 1
    return ",".join([*layers, "3:1"])
