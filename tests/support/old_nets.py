"""One small net in each of Caffe's three syntaxes, and old nets that use every old field."""

import numpy as np

from cupresso.protos import caffe_pb2 as pb

V0 = """\
input: "x"
input_dim: 2 input_dim: 1 input_dim: 4 input_dim: 4
layers {
  layer { name: "pad" type: "padding"
    pad: 1 }
  bottom: "x" top: "padded"
}
layers {
  layer { name: "conv"
    type: "conv"
    num_output: 2
    kernelsize: 3
    blobs_lr: 1
    blobs_lr: 2 weight_decay: 0 }
  bottom: "padded"
  top: "conv"
}
layers { layer { name: "fc" type: "innerproduct" num_output: 3 } bottom: "conv" top: "fc" }
"""

V1 = """\
input: "x"
input_shape { dim: [2, 1, 4, 4] }
layers {
  name: "conv"
  type: CONVOLUTION
  bottom: "x" top: "conv"
  blobs_lr: 1
  blobs_lr: 2 weight_decay: 0
  convolution_param { num_output: 2 pad: 1
    kernel_size: 3 }
}
layers { name: "fc" type: INNER_PRODUCT bottom: "conv" top: "fc"
  inner_product_param { num_output: 3 } }
"""

TODAY = """\
layer { name: "input" type: "Input" top: "x" input_param { shape { dim: [2, 1, 4, 4] } } }
layer { name: "conv" type: "Convolution" bottom: "x" top: "conv"
  param { lr_mult: 1 decay_mult: 0 } param { lr_mult: 2 }
  convolution_param { num_output: 2 pad: 1 kernel_size: 3 } }
layer { name: "fc" type: "InnerProduct" bottom: "conv" top: "fc"
  inner_product_param { num_output: 3 } }
"""

_FILLERS = 'weight_filler { type: "xavier" } bias_filler { value: 1 }'
_TRANSFORM = 'scale: 0.5 meanfile: "m" cropsize: 3 mirror: true source: "s" batchsize: 2'
_V0_SETTINGS = {
    "conv": f"num_output: 2 biasterm: false pad: 1 kernelsize: 3 group: 2 stride: 4 {_FILLERS}",
    "innerproduct": f"num_output: 2 biasterm: true weight_decay: [1, 0] {_FILLERS}",
    "pool": "pool: AVE pad: 1 kernelsize: 3 stride: 2",
    "dropout": "dropout_ratio: 0.25",
    "lrn": "local_size: 3 alpha: 0.0001 beta: 0.5 k: 2",
    "concat": "concat_dim: 0",
    "data": f"{_TRANSFORM} rand_skip: 5",
    "images": f"{_TRANSFORM} rand_skip: 5 shuffle_images: true new_height: 6 new_width: 7",
    "window_data": f"{_TRANSFORM} det_fg_threshold: 0.1 det_bg_threshold: 0.2 "
    'det_fg_fraction: 0.3 det_context_pad: 4 det_crop_mode: "square"',
    "hdf5_data": 'source: "s" batchsize: 2',
    "hdf5_output": 'hdf5_output_param { file_name: "f" }',
    "infogain_loss": 'source: "s"',
    **dict.fromkeys(("accuracy", "bnll", "euclidean_loss", "flatten", "im2col", "relu"), ""),
    **dict.fromkeys(("multinomial_logistic_loss", "sigmoid", "softmax", "softmax_loss"), ""),
    **dict.fromkeys(("split", "tanh"), ""),
}
EVERY_V0 = "".join(
    f'layers {{ layer {{ name: "{kind}" type: "{kind}" {settings} }} top: "{kind}" }}\n'
    for kind, settings in _V0_SETTINGS.items()
)

_OLD_TRANSFORM = '{ source: "s" scale: 0.5 mean_file: "m" crop_size: 3 mirror: true }'
_V1_SETTINGS = {
    "DATA": f"data_param {_OLD_TRANSFORM} transform_param {{ scale: 2 force_gray: true }}",
    "IMAGE_DATA": f"image_data_param {_OLD_TRANSFORM} include {{ phase: TEST }}",
    "WINDOW_DATA": f'window_data_param {_OLD_TRANSFORM} exclude {{ stage: "s" }}',
    "CONVOLUTION": 'param: "w" blob_share_mode: PERMISSIVE blobs_lr: [1, 2] weight_decay: 3',
    "SOFTMAX_LOSS": "loss_weight: 0.3 loss_param { ignore_label: 2 } softmax_param { }",
    "UNPOOLING": 'bottom: ["x", "mask"] unpooling_param { unpool_size: 4 }',
}
_V1_LAYERS = {
    number: f'layers {{ name: "{kind}" type: {kind} {_V1_SETTINGS.get(kind, "")} }}\n'
    for kind, number in pb.V1LayerParameter.LayerType.items()
}
EVERY_V1 = "".join(_V1_LAYERS.values())
# Forks' types have numbers from 10000 up, and Caffe cannot parse them.
EVERY_V1_OF_CAFFE = "".join(text for number, text in _V1_LAYERS.items() if number < 10000)


def old_weights(version):
    """A weight file's content for the nets above, with 4-D blobs, and its arrays by layer."""
    random = np.random.RandomState(0)
    shapes = {"conv": [(2, 1, 3, 3), (1, 1, 1, 2)], "fc": [(1, 1, 3, 32), (1, 1, 1, 3)]}
    arrays = {name: [random.randn(*shape) for shape in both] for name, both in shapes.items()}
    net = pb.NetParameter(name="old")
    for name, kind, number in (("conv", "conv", 4), ("fc", "innerproduct", 14)):
        if version == 0:
            layer = net.layers.add(layer={"name": name, "type": kind}).layer
        else:
            layer = net.layers.add(name=name, type=number)
        for array in arrays[name]:
            sizes = dict(zip(("num", "channels", "height", "width"), array.shape, strict=True))
            layer.blobs.add(data=array.ravel().tolist(), **sizes)
    return net.SerializeToString(), arrays
