"""The ops that layers declare. Each lowers itself to backend kernels, and has a NumPy reference."""

# ruff: noqa: F401

from jitcaffe.ops.activations import absolute, bnll, clip, elu, exp, log, sigmoid, swish, tanh, threshold
from jitcaffe.ops.arithmetic import add, copy, maximum, multiply, weighted_add
from jitcaffe.ops.base import USER_KERNEL_TYPES
from jitcaffe.ops.batch_norm import moments, running_total, standardize, standardizing_factors
from jitcaffe.ops.class_losses import hinge_loss, infogain_loss, logistic_loss, softmax_loss
from jitcaffe.ops.classification import accuracy, class_indices, softmax
from jitcaffe.ops.concatenation import concatenate, cut, discard
from jitcaffe.ops.custom import algorithms
from jitcaffe.ops.custom.array_kernel import ArrayKernel
from jitcaffe.ops.custom.cuda_kernel import CudaArrayKernel
from jitcaffe.ops.dropout import dropout_mask
from jitcaffe.ops.gemm import gemm
from jitcaffe.ops.linear import convolution, deconvolution, inner_product
from jitcaffe.ops.lrn import damp, local_response
from jitcaffe.ops.mvn import center_rows, standardize_rows
from jitcaffe.ops.pair_losses import contrastive_loss, euclidean_loss, sigmoid_loss
from jitcaffe.ops.per_channel import affine, broadcast, prelu
from jitcaffe.ops.pooling import average_pool, max_pool, positive_ratio, stochastic_pool
from jitcaffe.ops.power import power
from jitcaffe.ops.rectifier import relu
from jitcaffe.ops.recurrence import recurrence
from jitcaffe.ops.recurrent_cells import lstm_unit
from jitcaffe.ops.reduction import sum_of_magnitudes, sum_of_squares, sum_of_values
from jitcaffe.ops.regions import crop, im2col, tile
from jitcaffe.ops.selection import take, top_k

USER_KERNEL_TYPES.update(cpu=ArrayKernel, cuda=CudaArrayKernel)
