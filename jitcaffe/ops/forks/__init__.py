"""The ops that only the layers of forks need."""

# ruff: noqa: F401

from jitcaffe.ops.forks.boxes import decode_anchors, decode_cells, decode_priors, prior_boxes
from jitcaffe.ops.forks.formulas import mish, relu6, smooth_l1, unit_length
from jitcaffe.ops.forks.regions import position_sensitive_pool, region_pool
from jitcaffe.ops.forks.resampling import resample, transpose, unpool
from jitcaffe.ops.forks.suppression import suppress
