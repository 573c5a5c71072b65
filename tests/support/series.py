"""Small sets of time series, and settings under which a search of them takes a second."""

import numpy as np

from cupresso.search.tuner import finals, trials

NAMES = np.array(["slow", "middling", "fast"])
TINY = {
    "cnn_max_layers": 2,
    "cnn_max_filters": 8,
    "cnn_max_fc_nodes": 16,
    "deepconvlstm_max_conv_layers": 1,
    "deepconvlstm_max_conv_filters": 8,
    "deepconvlstm_max_lstm_layers": 2,
    "deepconvlstm_min_lstm_dims": 16,
    "deepconvlstm_max_lstm_dims": 16,
    "resnet_max_network_depth": 2,
    "resnet_max_filters_number": 8,
    "IT_max_network_depth": 3,
    "IT_max_filters_number": 8,
    "lite_max_filters_number": 8,
    "lite_max_max_kernel_size": 8,
    "low_lr": 2,
    "high_lr": 2.3,
    "low_reg": 4,
}


def waves(count=30, steps=16, seed=0, is_ragged=False):
    """Two channels, far from zero. The class is the frequency, and the classes come in blocks."""
    generator, y = np.random.default_rng(seed), np.arange(count) * 3 // count
    angles = np.array([0.3, 1.2, 2.6])[y, None] * np.arange(steps)
    angles += generator.uniform(0, 1, (count, 1))
    x = np.stack([np.sin(angles), np.cos(angles)], 2) + generator.normal(0, 0.1, (count, steps, 2))
    x = (x * (100, 0.001) + (5000, 0)).astype(np.float32)
    if is_ragged:
        return [each[: steps - n % 7] for n, each in enumerate(x)], y
    return x, y


def shorten_tuning(monkeypatch, trial=30, final=60, held_out=1):
    monkeypatch.setattr(trials, "TRIAL_LENGTH", (1, trial))
    monkeypatch.setattr(finals, "FINAL_LENGTH", (1, final))
    monkeypatch.setattr(finals, "ENOUGH_HELD_OUT", held_out)


def ts_text(x, labels, kind="@classLabel true"):
    rows = (":".join(",".join(map(str, channel)) for channel in each.T) for each in x)
    lines = (f"{row}:{label}\n" for row, label in zip(rows, labels, strict=True))
    return f"@problemName waves\n{kind}\n@data\n{''.join(lines)}"
