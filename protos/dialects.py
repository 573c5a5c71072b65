"""How the forks of Caffe differ from it in what a prototxt says. docs/forks.md explains each table.

The tables are applied once, when a net is read. Nothing that comes later knows about forks.
"""

from collections.abc import Callable

from .layer_in_net import LayerInNet
from .meanings import converted, edge_detection, segmentation, video
from .meanings.faces_and_regions import settle_normalize, settle_roi_align
from .meanings.ocr import settle_lstm, settle_transpose, settle_warp_ctc_loss
from .meanings.prior_box import settle_prior_box

DIALECTS: dict[str, dict[str, str]] = {
    "caffe": {},
    "amsoftmax": {"src/caffe/layers/normalize_layer.cpp": r"normalize_type"},
    "darknet": {"src/caffe/layers/pooling_layer.cpp": r"kernel_h_ - stride_h_\) % 2"},
    "cascade-rcnn": {"src/caffe/layers/roi_align_layer.cpp": r"pooled_height_ *\+ *1"},
    "ssd": {"src/caffe/layers/prior_box_layer.cpp": r"int min_size_ = min_sizes_"},
    "fcn": {"src/caffe/layers/crop_layer.cpp": "DiagonalAffineMap"},
    "hed": {
        "src/caffe/layers/crop_layer.cpp": "DiagonalAffineMap",
        "src/caffe/layers/sigmoid_cross_entropy_loss_layer.cpp": "count_pos",
    },
    "pspnet": {"src/caffe/layers/bn_layer.cpp": "slope_filler"},
    "rcf": {
        "src/caffe/layers/auto_crop_layer.cpp": "DiagonalAffineMap",
        "src/caffe/layers/sigmoid_cross_entropy_loss_layer.cpp": "count_pos",
    },
    "segnet": {"src/caffe/layers/bn_layer.cpp": "bn_mode"},
    "tsn": {"src/caffe/layers/video_data_layer.cpp": "num_segments"},
    "caffe-lstm": {"src/caffe/layers/lstm_layer.cpp": r"N_ = this->layer_param_\.lstm_param"},
    "caffe_ocr": {"src/caffe/layers/warp_ctc_loss_layer.cpp": r"blank_index_ == 0"},
    "ctpn": {"src/caffe/layers/lstm_layer.cpp": r"N_ = bottom\[0\]->shape\(1\);[^}]*lstm_param"},
}
"""For each dialect, the files of a checkout that show it, and a regular expression that each
must hold. A path may have wildcards. A dialect with no files can only be chosen by name."""

TYPE_SPELLINGS: dict[str, str] = {
    "MaskPooling": "ChannelScale",
    "NdConvolution": "Convolution",
    "NdPooling": "Pooling",
}
"""A fork's name for a layer type, and ours."""

FIELD_SPELLINGS: dict[str, str] = {
    "layer.convolution3d_param": "convolution_param",
    "layer.cudnn_batch_norm_param": "bn_param",
    "layer.pooling3d_param": "pooling_param",
    "convolution_param.hole": "dilation",
    "upsample_param.height_scale": "scale_h",
    "upsample_param.width_scale": "scale_w",
}
"""A fork's name for a field, as "block.field", and our name for it in the same block."""

IGNORED_SETTINGS: tuple[str, ...] = (
    "engine",
    "cudnn_math_override",
    "richness",
    "mem_param",
    "layer.quantization_param",
    "convolution_param.conv_algos_override",
    "convolution_param.cudnn_convolution_algo_seeker",
    "denseblock_param.gpuIdx",
    "denseblock_param.workspace_MB",
    "denseblock_param.BC_ultra_space_efficient",
    "convolution_param.conv_algorithm",
    "default_conv_algos_override",
    "default_cudnn_math_override",
    *(
        f"{scope}{direction}_{what}"
        for scope in ("default_", "layer.")
        for direction in ("forward", "backward")
        for what in ("type", "math")
    ),
    "global_grad_scale",
    "global_grad_scale_adaptive",
    "solver_data_type",
    "layer.device",
    "reduce_buckets",
    "eltwise_mem_sharing",
    "reduced_memory_inference",
    "transform_param.use_gpu_transform",
    "data_param.parser_threads",
    "data_param.threads",
    "image_data_param.threads",
    "convolution_param.filter_group",
    "device_id",
    "group_id",
    "richness",
    "mem_param",
)
"""Fields that only choose a kernel, a precision or a device, as "block.field" or, for any block,
"field". They are dropped with one warning a file, except for Caffe's own values of `engine`
and a single `device_id`."""

MEANINGS: dict[str, Callable[[LayerInNet], None]] = {
    "Normalize": settle_normalize,
    "ROIAlign": settle_roi_align,
    "PriorBox": settle_prior_box,
    "Accuracy": segmentation.settle_accuracy,
    "AutoCrop": edge_detection.settle_auto_crop,
    "BN": segmentation.settle_bn,
    "Crop": edge_detection.settle_crop,
    "CuDNNBatchNorm": segmentation.settle_cudnn_batch_norm,
    "Unpooling": segmentation.settle_deconvnet_unpooling,
    "DenseImageData": segmentation.settle_label_range,
    "ImageLabelmapData": edge_detection.settle_edge_data,
    "ImageSegData": segmentation.settle_label_range,
    "SigmoidCrossEntropyLoss": edge_detection.settle_sigmoid_loss,
    "SoftmaxWithLoss": segmentation.settle_class_weighting,
    "Convolution3D": video.settle_3d,
    "Deconvolution3D": video.settle_3d,
    "Pooling3D": video.settle_3d,
    "VideoData": video.settle_video_data,
    "Lstm": settle_lstm,
    "Transpose": settle_transpose,
    "WarpCTCLoss": settle_warp_ctc_loss,
    "Upsample": converted.settle_upsample,
    "DetectionOutput": converted.settle_refined_detections,
    "Pooling": converted.settle_darknet_pooling,
    "PriorBoxClustered": converted.settle_clustered_priors,
}
"""For a type that forks disagree on, the function that rewrites a layer to say what it means."""
