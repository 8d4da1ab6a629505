"""Convolutions on tiny feature maps, computed in cheaper ways that give the same result.

The source of these functions is also the plain code that a user gets, so they need only torch.
"""

from typing import Any

import torch


def live_conv2d(x: Any, weight: Any, *rest: Any) -> Any:
    found = cheaper_conv2d(x, weight, *rest)
    return torch.conv2d(x, weight, *rest) if found is None else found


def cheaper_conv2d(
    x: Any, weight: Any, bias: Any, stride: Any, padding: Any, dilation: Any, groups: int
) -> Any:
    """None where the usual convolution is as good."""
    if x.ndim != 4 or not all(type(each) is tuple for each in (stride, padding, dilation)):
        return None
    size, kernel, linear = x.shape[2:], weight.shape[2:], torch.nn.functional.linear
    spans = [live_span(*axis) for axis in zip(size, kernel, stride, padding, dilation, strict=True)]
    if not all(spans):
        return None
    (top, bottom, above, below, height), (left, right, before, after, width) = spans
    is_trimmed = (bottom - top, right - left) != kernel
    was_channels_last = x.stride(1) == 1 and not x.is_contiguous()
    if is_trimmed:
        weight = weight[:, :, top:bottom, left:right]
        if above or below or before or after:
            x = torch.nn.functional.pad(x, (before, after, above, below))
        size, kernel, padding = x.shape[2:], weight.shape[2:], (0, 0)
    is_unpadded = groups == 1 and padding == (0, 0)
    if is_unpadded and size == kernel:  # one window
        return linear(x.flatten(1), weight.flatten(1).contiguous(), bias)[:, :, None, None]
    if is_unpadded and kernel == (1, 1) and height * width <= 16:
        pixels = x[:, :, :: stride[0], :: stride[1]].permute(0, 2, 3, 1).flatten(0, 2)
        y = linear(pixels, weight.flatten(1).contiguous(), bias)
    elif (size, kernel, stride, padding, dilation, groups) == (
        (2, 2),
        (3, 3),
        (1, 1),
        (1, 1),
        (1, 1),
        1,
    ) and len(x) >= 8:
        # Each pixel meets each other once: 16 products instead of 36, if a batch repays the copy.
        taps = torch.tensor([4, 5, 7, 8, 3, 4, 6, 7, 1, 2, 4, 5, 0, 1, 3, 4], device=x.device)
        blocks = weight.permute(2, 3, 0, 1).flatten(0, 1).contiguous().index_select(0, taps)
        matrix = blocks.unflatten(0, (4, 4)).transpose(1, 2).reshape(4 * len(weight), -1)
        y = linear(
            x.permute(0, 2, 3, 1).flatten(1), matrix, None if bias is None else bias.repeat(4)
        )
    else:
        return torch.conv2d(x, weight, bias, stride, 0, dilation, groups) if is_trimmed else None
    y = y.view(len(x), height, width, len(weight)).permute(0, 3, 1, 2)
    return y if was_channels_last else y.contiguous()


def live_span(size: int, taps: int, step: int, pad: int, gap: int) -> tuple[int, ...]:
    """Along one axis: the taps that meet a pixel, the padding they need, and the output's size."""
    reach = (size + 2 * pad - gap * (taps - 1) - 1) // step * step  # of the last window
    first, last = max(0, -((reach - pad) // gap)), min(taps - 1, (size - 1 + pad) // gap)
    if reach < 0 or first > last:
        return ()
    after = reach + last * gap - pad - size + 1
    return first, last + 1, pad - first * gap, after, reach // step + 1
