"""GoogLeNet's sizes, in a module that its PyTorch twin can import without importing Cupresso."""

# GoogLeNet's blocks. Each has the widths of: 1x1, before 3x3, 3x3, before 5x5, 5x5, after pooling.
INCEPTION_STAGES = [
    [(64, 96, 128, 16, 32, 32), (128, 128, 192, 32, 96, 64)],
    [
        (192, 96, 208, 16, 48, 64),
        (160, 112, 224, 24, 64, 64),
        (128, 128, 256, 24, 64, 64),
        (112, 144, 288, 32, 64, 64),
        (256, 160, 320, 32, 128, 128),
    ],
    [(256, 160, 320, 32, 128, 128), (384, 192, 384, 48, 128, 128)],
]
