"""How to add each type of layer to a draft, with random settings that Caffe 1.0 can judge."""

from math import ceil, prod

import numpy as np

from cupresso.formats.models.blobs import StoredBlob, to_proto

from support.random_nets.draft import MAY_SHARE_OR_FREEZE

RECIPES = []
LEGACY_RANKS = (1, 2, 3, 4, 4)  # Caffe's older layers ask for num(), which allows no more
UNFORCED = set()  # Caffe aborts on these under force_backward


def recipe(share=1, unforced=False):
    """A layer with many options gets a larger share of the draws."""

    def register(function):
        RECIPES.extend([function] * share)
        if unforced:
            UNFORCED.add(function)
        return function

    return register


def moderate(x):
    """Far out, slopes such as 1 - y * y are all rounding error."""
    return np.abs(x.values).max() <= 3


def moderate_and_nonzero(x):
    """Caffe's Power, and its PROD without stable_prod_grad, divide by the bottom."""
    return moderate(x) and np.abs(x.values).min() > 1e-6


def engine(net):
    return net.maybe("CAFFE")


def close(blobs):
    for blob in blobs:
        blob.is_open = False


# Windows


def per_axis(net, name, sizes, default=None, may_list=True):
    """One of the ways to spell a size for each spatial axis."""
    stem, ways = name.removesuffix("_size"), []
    if may_list:
        ways.append({name: sizes})
    if len(set(sizes)) == 1:
        ways.append({name: sizes[:1] if may_list else sizes[0]})
    if set(sizes) == {default}:
        ways.append({})
    if len(sizes) == 2:
        ways.append({f"{stem}_h": sizes[0], f"{stem}_w": sizes[1]})
    return net.one_of(*ways)


def sliding(net, transposed=False):
    """A bottom, its channel axis, and the convolution_param of a window that fits."""
    x = net.pick((4,)) if net.chance(0.7) else net.pick((3, 5))
    axis = net.between(max(0, x.rank - 4), x.rank - 2) if net.chance(0.3) else 1
    windows = []
    for size in x.shape[axis + 1 :]:
        while True:
            kernel, stride = net.between(1, 4 if x.rank < 5 else 2), net.one_of(1, 1, 2, 3)
            pad, dilation = net.one_of(0, 1, 1, 2), net.one_of(1, 1, 2)
            reach = dilation * (kernel - 1) + 1 - 2 * pad
            if (stride * (size - 1) + reach >= 1) if transposed else (reach <= size):
                break
        windows.append((kernel, stride, pad, dilation))
    if net.chance(0.25):  # the commonest windows, which have kernels of their own
        windows = [net.one_of((3, 1, 1, 1), (3, 1, 1, 1), (1, 1, 0, 1))] * len(windows)
    kernel, stride, pad, dilation = map(list, zip(*windows, strict=True))
    param = per_axis(net, "kernel_size", kernel) | per_axis(net, "stride", stride, 1)
    param |= per_axis(net, "pad", pad, 0)
    param |= {"dilation": dilation[:1] if len(set(dilation)) == 1 else dilation}
    param |= {"axis": net.spelt(axis, x.rank, 1), "force_nd_im2col": net.maybe(True, False)}
    return x, axis, param | {"engine": engine(net)}


def convolve(net, kind):
    x, axis, param = sliding(net, transposed=kind == "Deconvolution")
    channels = x.shape[axis]
    group = net.one_of(*(n for n in range(1, channels + 1) if channels % n == 0))
    group = group if net.chance(0.6) else 1
    outputs = group * net.between(1, 3) if group > 1 else net.one_of(1, 2, 3, 4, 6, 8, 17, 32)
    param |= {"group": group, "num_output": outputs, "bias_term": net.maybe(True, False)}
    bottoms = [x, net.shaped(x.shape, but=x)] if net.chance(0.2) else [x]
    net.add(kind, bottoms, len(bottoms), convolution_param=param)


@recipe(3)
def convolution(net):
    convolve(net, "Convolution")


@recipe(2)
def deconvolution(net):
    convolve(net, "Deconvolution")


@recipe(2)
def im2col(net):
    x, _, param = sliding(net)
    if net.chance(0.4):  # both sides must ignore these
        param |= {"num_output": 3, "group": 2, "bias_term": False}
    net.add("Im2col", [x], copies=True, convolution_param=param)


@recipe(3)
def pooling(net):
    x, method = net.pick((4,)), net.one_of(None, "MAX", "AVE")
    if net.chance(0.25):  # so that windows hold ties
        (x,) = net.add("ReLU", [x], copies=True)
    param = {"pool": method, "engine": engine(net)}
    if net.chance(0.2):
        param["global_pooling"] = True
    else:
        windows = []
        for size in x.shape[2:]:
            kernel = net.between(1, min(size + 1, 4))
            # A stride above the kernel can leave the last window empty, where Caffe gives NaN.
            windows.append((kernel, net.between(1, kernel), net.between(kernel > size, kernel - 1)))
        if net.chance(0.5):
            windows = [windows[int(np.argmin(x.shape[2:]))]] * 2
        kernel, stride, pad = zip(*windows, strict=True)
        param |= per_axis(net, "kernel_size", kernel, may_list=False)
        param |= per_axis(net, "stride", stride, 1, False) | per_axis(net, "pad", pad, 0, False)
    count = 2 if method != "AVE" and net.chance(0.3) else 1
    close(net.add("Pooling", [x], count, copies=method != "AVE", pooling_param=param)[1:])


@recipe()
def spp(net):
    def fits(size, bins):
        kernel = ceil(size / bins)
        return (kernel * bins - size + 1) // 2 < kernel

    x, method = net.pick((4,)), net.one_of(None, "MAX", "AVE")
    most = sum(all(fits(size, bins) for size in x.shape[2:]) for bins in (1, 2, 4))
    param = {"pyramid_height": net.one_of(most, net.between(1, most)), "pool": method}
    net.add("SPP", [x], copies=method != "AVE", spp_param=param | {"engine": engine(net)})


# Products


@recipe(2)
def inner_product(net):
    x = net.pick()
    param = {"axis": net.spelt(net.between(0, x.rank - 1), x.rank, 1)}
    param |= {"num_output": net.one_of(1, 2, 3, 5, 8, 21), "transpose": net.maybe(True)}
    param |= {"bias_term": net.maybe(True, False)}
    net.add("InnerProduct", [x], inner_product_param=param)


@recipe(unforced=True)
def embed(net):
    rows = net.between(1, 6)
    indices = net.given(net.random.randint(rows, size=net.shape(net.between(1, 3))))
    param = {"input_dim": rows, "num_output": net.between(1, 6), "bias_term": net.maybe(False)}
    net.add("Embed", [indices], embed_param=param)


@recipe(2)
def shared_weights(net):
    """An earlier layer once more, on other data."""
    if net.chance(0.3) or not any(map(may_share, net.steps)):
        net.one_of(inner_product, inner_product, convolution)(net)
    step = net.one_of(*filter(may_share, net.steps))
    spec, x = step.spec, step.bottoms[0]
    blocks = {f.name: value for f, value in spec.ListFields() if f.name.endswith("_param")}
    x = net.shaped(x.shape, but=x) if x.is_open else net.given(np.flip(x.values))
    entries = [{"name": entry.name, "lr_mult": entry.lr_mult} for entry in spec.param]
    if spec.type == "InnerProduct" and net.chance(0.6):
        turned = blocks["inner_product_param"] = type(spec.inner_product_param)()
        turned.CopyFrom(spec.inner_product_param)
        turned.transpose = not turned.transpose
        entries[0]["share_mode"] = "PERMISSIVE"
    net.add(spec.type, [x], parameters=step.probe.parameters, param=entries, **blocks)


def may_share(step):
    spec = step.spec
    return spec.type in MAY_SHARE_OR_FREEZE and spec.param and not spec.param[0].share_mode


def broadcast(net, kind, param):
    x = net.pick()
    axis = net.between(0, x.rank - 1)
    count = net.between(0, x.rank - axis)
    param["axis"] = net.spelt(axis, x.rank, 1)
    bottoms = [x]
    if net.chance(0.35):
        bottoms.append(net.shaped(x.shape[axis : axis + count]))
    else:
        param["num_axes"] = net.one_of(count, -1) if axis + count == x.rank else count
    net.add(kind, bottoms, **{f"{kind.lower()}_param": param})


@recipe(2)
def scale(net):
    broadcast(net, "Scale", {"bias_term": net.maybe(True)})


@recipe()
def bias(net):
    broadcast(net, "Bias", {})


@recipe(3)
def eltwise(net):
    operation, is_stable = net.one_of(None, "SUM", "PROD", "PROD", "MAX", "MAX"), net.maybe(False)
    suits = moderate_and_nonzero if operation == "PROD" and is_stable is False else lambda _: True
    x = net.pick(suits=suits)
    others = [net.shaped(x.shape, x, suits) for _ in range(net.one_of(1, 1, 2))]
    param = {"operation": operation, "stable_prod_grad": is_stable if operation == "PROD" else None}
    if operation in (None, "SUM") and net.chance(0.6):
        param["coeff"] = [net.one_of(1, -1, 0.5) for _ in range(1 + len(others))]
    net.add("Eltwise", [x, *others], copies=operation == "MAX", eltwise_param=param)


# Elementwise


@recipe(2)
def relu(net):
    param = {"negative_slope": net.one_of(None, None, 0.1, -0.5), "engine": engine(net)}
    net.add("ReLU", [net.pick()], copies=not param["negative_slope"], relu_param=param)


@recipe()
def prelu(net):
    net.add("PReLU", [net.pick(LEGACY_RANKS[1:])], prelu_param={"channel_shared": net.maybe(True)})


@recipe()
def elu(net):
    net.add("ELU", [net.pick(suits=moderate)], elu_param={"alpha": net.maybe(0.5, 0)})


@recipe()
def sigmoid(net):
    net.add("Sigmoid", [net.pick(suits=moderate)], sigmoid_param={"engine": engine(net)})


@recipe()
def tanh(net):
    net.add("TanH", [net.pick(suits=moderate)], tanh_param={"engine": engine(net)})


@recipe()
def bnll(net):
    net.add("BNLL", [net.pick(suits=moderate)])


@recipe()
def abs_val(net):
    net.add("AbsVal", [net.pick()], copies=True)


@recipe()
def dropout(net):
    phase = "TEST" if net.phase == "TRAIN" else None
    param = {"dropout_ratio": net.maybe(0.2)}
    net.add("Dropout", [net.pick()], copies=True, phase=phase, dropout_param=param)


def positive_affine(net, x):
    """A scale and a shift that take all of x to 0.1 or more."""
    scale = net.maybe(0.5, -1)
    is_positive = (x.values * (scale or 1)).min() > 0.1
    return {"scale": scale, "shift": None if is_positive else 3.5}


@recipe()
def power(net):
    x, exponent = net.pick(suits=moderate_and_nonzero), net.one_of(None, 2, 3, 0, 0.5, -1, 1.3)
    if exponent in (None, 2, 3, 0):
        param = {"scale": net.maybe(0.5, -1), "shift": net.maybe(0.7) if exponent != 3 else None}
    else:
        param = positive_affine(net, x)
    net.add("Power", [x], power_param=param | {"power": exponent})


@recipe()
def exp(net):
    param = {"base": net.maybe(2, 0.5), "scale": net.maybe(0.5, -1), "shift": net.maybe(-0.7)}
    net.add("Exp", [net.pick(suits=moderate)], exp_param=param)


@recipe()
def log(net):
    x = net.pick(suits=moderate)
    net.add("Log", [x], log_param=positive_affine(net, x) | {"base": net.maybe(2, 10)})


def without_backward(tops):
    """Caffe aborts if a gradient is asked of the layer, so no loss may lie above it then."""
    close(top for top in tops if top.is_trainable)


@recipe(unforced=True)
def threshold(net):
    param = {"threshold": net.maybe(0.25, -0.5)}
    without_backward(net.add("Threshold", [net.pick()], copies=True, threshold_param=param))


# Normalising


@recipe(2)
def batch_norm(net):
    x = net.pick((2, 3, 4, 4, 5))
    channels = x.shape[1]
    sums = [net.uniform(channels), net.uniform(channels, 1, 4), net.uniform(1, 1, 3)]
    param = {"use_global_stats": net.maybe(True, False), "eps": net.maybe(0.01)}
    param["moving_average_fraction"] = net.maybe(0.9)
    net.add("BatchNorm", [x], parameters=sums, batch_norm_param=param)


@recipe(2)
def lrn(net):
    param = {"local_size": net.maybe(1, 3, 3, 11), "alpha": net.maybe(0.3), "k": net.maybe(2)}
    param |= {"beta": net.maybe(0.6), "norm_region": net.maybe("WITHIN_CHANNEL")}
    net.add("LRN", [net.pick((4,))], lrn_param=param | {"engine": engine(net)})


@recipe()
def mvn(net):
    param = {"normalize_variance": net.maybe(False), "across_channels": net.maybe(True)}
    net.add("MVN", [net.pick((2, 3, 4, 4))], mvn_param=param | {"eps": net.maybe(0.01)})


@recipe()
def softmax(net):
    x = net.pick(suits=moderate)
    param = {"axis": net.spelt(net.between(0, x.rank - 1), x.rank, 1), "engine": engine(net)}
    net.add("Softmax", [x], softmax_param=param)


@recipe(2)
def reduction(net):
    x = net.pick()
    param = {"axis": net.spelt(net.between(0, x.rank - 1), x.rank, 0), "coeff": net.maybe(-0.5)}
    param["operation"] = net.one_of(None, "ASUM", "SUMSQ", "MEAN")
    net.add("Reduction", [x], reduction_param=param)


# Shapes


def axis_or_dim(net, old_name, axis, rank):
    return {old_name: axis} if net.chance(0.4) else {"axis": net.spelt(axis, rank, 1)}


@recipe(2)
def concat(net):
    x = net.pick()
    axis, bottoms = net.between(0, x.rank - 1), [x]

    def joins(other):
        return other.rank == x.rank and not np.delete(np.subtract(other.shape, x.shape), axis).any()

    for _ in range(net.one_of(0, 1, 1, 1, 2)):
        shape = (*x.shape[:axis], net.between(1, 4), *x.shape[axis + 1 :])
        bottoms.append(net.existing(joins) if net.chance(0.6) else net.fresh(shape))
    param = axis_or_dim(net, "concat_dim", axis, x.rank)
    (y,) = net.add("Concat", bottoms, copies=True, concat_param=param)
    y.shares_diff = len(bottoms) == 1


@recipe(2)
def slice_(net):
    x = net.pick()
    axis = net.between(0, x.rank - 1)
    count = min(net.between(2, 3), x.shape[axis])
    param = axis_or_dim(net, "slice_dim", axis, x.rank)
    if x.shape[axis] % count or net.chance(0.3):
        param["slice_point"] = sorted(1 + net.random.permutation(x.shape[axis] - 1)[: count - 1])
    net.add("Slice", [x], count, copies=True, slice_param=param)[0].shares_diff = count == 1


@recipe()
def split(net):
    net.add("Split", [net.pick()], net.between(1, 3), copies=True)


@recipe()
def flatten(net):
    # Caffe's Flatten swaps its bottom's diff for another, and what shared the old one gets nothing.
    x = net.existing(lambda x: x.rank and not x.shares_diff)
    if x is None:
        (x,) = net.add("AbsVal", [net.pick()], copies=True)
    first = net.between(0, x.rank - 1)
    last = net.spelt(net.between(first, x.rank - 1), x.rank, x.rank - 1)
    param = {"axis": net.spelt(first, x.rank, 1), "end_axis": last}
    net.add("Flatten", [x], copies=True, flatten_param=param)


@recipe()
def reshape(net):
    x = net.pick()
    start = net.between(0, x.rank - 1)
    stop = net.between(start, x.rank)
    left, dims = prod(x.shape[start:stop]), []
    for _ in range(net.between(0, min(2, 4 - x.rank + stop - start) if x.rank < 5 else 0)):
        dims.append(net.one_of(*(n for n in range(1, left + 1) if left % n == 0)))
        left //= dims[-1]
    dims.append(net.one_of(left, -1))
    if dims[0] == x.shape[start] and net.chance(0.7):
        dims[0] = 0
    param = {"shape": {"dim": dims}, "axis": net.spelt(start, x.rank + 1, 0)}
    param["num_axes"] = None if stop == x.rank and net.chance(0.5) else stop - start
    net.add("Reshape", [x], copies=True, reshape_param=param)[0].shares_diff = True


@recipe()
def tile(net):
    x = net.pick()
    param = {"axis": net.spelt(net.between(0, x.rank - 1), x.rank, 1), "tiles": net.between(1, 3)}
    net.add("Tile", [x], copies=True, tile_param=param)


@recipe()
def crop(net):
    x = net.pick()
    axis = net.between(0, x.rank - 1)
    model = net.existing(lambda m: m.rank == x.rank and np.less(m.shape, x.shape)[axis:].all())
    model = model or net.fresh(tuple(net.between(1, size) for size in x.shape))
    room = [int(n) for n in np.subtract(x.shape, model.shape)[axis:]]
    offsets = net.one_of([], [min(room)], *[[net.between(0, n) for n in room]] * 2)
    param = {"axis": net.spelt(axis, x.rank, 2), "offset": offsets}
    net.add("Crop", [x, model], copies=True, crop_param=param)


@recipe(unforced=True)
def batch_reindex(net):
    x = net.pick()
    indices = net.given(net.random.randint(x.shape[0], size=net.between(1, 5)))
    net.add("BatchReindex", [x, indices], copies=True)


@recipe(unforced=True)
def filter_(net):
    x = net.pick(LEGACY_RANKS)
    selector = net.random.randint(2, size=x.shape[0])
    selector[net.between(0, x.shape[0] - 1)] = 1
    bottoms = [x, net.shaped(x.shape, but=x), net.given(selector)]
    # Until the first pass the tops hold every item, so they match nothing but each other.
    tops = net.add("Filter", bottoms, 2, copies=True)
    close(tops)
    add_loss(net, "EuclideanLoss", tops)


@recipe()
def silence(net):
    net.add("Silence", [net.pick() for _ in range(net.between(1, 2))], 0)


@recipe(2, unforced=True)
def arg_max(net):
    x = net.pick()
    axis = net.maybe(*range(-x.rank, x.rank))
    size = prod(x.shape[1:]) if axis is None else x.shape[axis]
    param = {"axis": axis, "top_k": net.between(1, min(size, 3)), "out_max_val": net.maybe(True)}
    without_backward(net.add("ArgMax", [x], copies=True, argmax_param=param))


# Recurrence


def recurrent(net, kind, states):
    x, units = net.pick((3, 3, 4), moderate), net.one_of(1, 3, 4, 18)
    streams, is_exposed = x.shape[1], net.maybe(True, False, True)
    bottoms = [x, net.given(net.uniform(x.shape[:2]) > -1)]
    if net.chance(0.4):
        bottoms.append(net.shaped((streams, *net.shape(net.between(1, 2))), suits=moderate))
    states = states if is_exposed else 0
    bottoms += [net.shaped((1, streams, units), suits=moderate) for _ in range(states)]
    param = {"num_output": units, "expose_hidden": is_exposed, "debug_info": net.maybe(True, False)}
    net.add(kind, bottoms, 1 + states, recurrent_param=param)[0].shares_diff = True


@recipe()
def lstm(net):
    recurrent(net, "LSTM", 2)


@recipe()
def rnn(net):
    recurrent(net, "RNN", 1)


@recipe()
def lstm_unit(net):
    c = net.existing(lambda x: x.rank == 3 and x.shape[0] == 1 and moderate(x))
    c = c or net.fresh((1, *net.shape(2)))
    _, streams, units = c.shape
    gates = net.shaped((1, streams, 4 * units), suits=moderate)
    net.add("LSTMUnit", [c, gates, net.given(net.uniform((1, streams)) > -1)], 2)


# Losses


def add_loss(net, kind, bottoms, tops=1, **settings):
    # Caffe's default is one weight, which does not do for two tops.
    weight = net.maybe(0.5, 2, -1) if tops == 1 else net.one_of(1, 0.5)
    weights = None if weight is None else [weight, 0][:tops]
    # A layer that read a loss would overwrite its weight in Caffe, or have it counted twice.
    close(net.add(kind, bottoms, tops, loss_weight=weights, **settings))


def labelled(net, suits=moderate):
    """Scores, their axis, labels, and the label to ignore."""
    x = net.pick((2, 3, 4, 4), lambda x: suits(x) and max(x.shape[1:]) > 1)
    axis = net.one_of(*[axis for axis in range(1, x.rank) if x.shape[axis] > 1] or [1])
    labels = net.random.randint(x.shape[axis], size=(*x.shape[:axis], *x.shape[axis + 1 :]))
    ignored = net.maybe(-1, 255, int(labels.flat[0]) + 1)
    if ignored is not None:  # never the first, since Caffe 1.0's Accuracy would be 0 / 0
        labels.flat[1:] = np.where(net.uniform(labels.size - 1) > 1, ignored, labels.flat[1:])
    return x, axis, net.given(labels), ignored


def loss_param(net, ignored, old_spellings=(True, False)):
    modes = [{"normalization": mode} for mode in ("FULL", "VALID", "BATCH_SIZE", "NONE")]
    modes += [{"normalize": value} for value in old_spellings]
    return net.one_of({}, *modes) | {"ignore_label": ignored}


@recipe(3)
def softmax_loss(net):
    x, axis, labels, ignored = labelled(net)
    settings = {"softmax_param": {"axis": net.spelt(axis, x.rank, 1), "engine": engine(net)}}
    settings["loss_param"] = loss_param(net, ignored)
    add_loss(net, "SoftmaxWithLoss", [x, labels], **settings)


@recipe(3)
def infogain_loss(net):
    x, axis, labels, ignored = labelled(net)
    matrix = net.uniform((1, 1, x.shape[axis], x.shape[axis]), 0, 1)
    bottoms, param = [x, labels], {"axis": net.spelt(axis, x.rank, 1)}
    if net.force_backward or net.chance(0.3):  # Caffe would force a gradient on H, and abort
        path = net.folder / f"{net.seed}-{len(net.steps)}.binaryproto"
        path.write_bytes(to_proto(StoredBlob(matrix)).SerializeToString())
        param["source"] = str(path)
    else:
        bottoms.append(net.given(matrix))
    settings = {"infogain_loss_param": param, "loss_param": loss_param(net, ignored, ())}
    add_loss(net, "InfogainLoss", bottoms, net.one_of(1, 1, 2), **settings)


@recipe(3)
def sigmoid_cross_entropy_loss(net):
    x, ignored = net.pick(suits=moderate), net.maybe(-1, 255)
    targets = net.uniform(x.shape, 0, 1)
    targets = np.round(targets) if net.chance(0.5) else targets
    if ignored is not None:
        targets[net.uniform(x.shape) > 1] = ignored
    bottoms = [x, net.given(targets)]
    add_loss(net, "SigmoidCrossEntropyLoss", bottoms, loss_param=loss_param(net, ignored))


def sample_labels(net, x):
    return net.given(net.random.randint(prod(x.shape[1:]), size=x.shape[0]))


@recipe()
def multinomial_logistic_loss(net):
    (x,) = net.add("Softmax", [net.pick((2, 3, 4), moderate)])
    add_loss(net, "MultinomialLogisticLoss", [x, sample_labels(net, x)])


@recipe()
def hinge_loss(net):
    x = net.pick(LEGACY_RANKS)
    param = {"norm": net.maybe("L2")}
    add_loss(net, "HingeLoss", [x, sample_labels(net, x)], hinge_loss_param=param)


@recipe()
def euclidean_loss(net):
    x = net.pick(LEGACY_RANKS)
    shape = net.one_of(x.shape, (x.shape[0], prod(x.shape[1:])))
    add_loss(net, "EuclideanLoss", [x, net.shaped(shape, but=x)])


@recipe()
def contrastive_loss(net):
    a = net.pick((2,))
    bottoms = [a, net.shaped(a.shape, but=a), net.given(net.random.randint(2, size=a.shape[0]))]
    param = {"margin": net.maybe(4, 12), "legacy_version": net.maybe(True)}
    add_loss(net, "ContrastiveLoss", bottoms, contrastive_loss_param=param)


@recipe(2, unforced=True)
def accuracy(net):
    # Caffe 1.0 and master settle ties differently.
    x, axis, labels, ignored = labelled(net, lambda x: np.unique(x.values).size == x.values.size)
    param = {"axis": net.spelt(axis, x.rank, 1), "ignore_label": ignored}
    param["top_k"] = net.between(1, min(3, x.shape[axis]))
    close(net.add("Accuracy", [x, labels], net.between(1, 2), copies=True, accuracy_param=param))
