# What hipSPARSELt's 2024 definitions lack: the gate, the four fp8 forms, int32 output, C as D in place,
# row-major results and batch strides. The format and the field names are those of its later versions.
---
Dictionary lists to expand:
  - arguments
  - transA_transB
  - alpha_beta
  - matrix_size
  - precision
  - function: precision

Defaults:
  category: quick
  M: 48
  N: 80
  K: 96
  transA: T
  transB: N
  alpha: 2
  beta: 0
  batch_count: 1
  initialization: rand_int
  sparse_b: [false, true]

Definitions:
  - &half { a_type: f16_r, b_type: f16_r, c_type: f16_r, d_type: f16_r, compute_type: c_f32_r }
  - &bf16 { a_type: bf16_r, b_type: bf16_r, c_type: bf16_r, d_type: bf16_r, compute_type: c_f32_r }
  - &int8 { a_type: i8_r, b_type: i8_r, c_type: i8_r, d_type: i8_r, compute_type: c_i32_r }
  - &int8_int32 { a_type: i8_r, b_type: i8_r, c_type: i32_r, d_type: i32_r, compute_type: c_i32_r }
  - &f8 { a_type: f8_r, b_type: f8_r, c_type: f32_r, d_type: f32_r, compute_type: c_f32_r }
  - &bf8 { a_type: bf8_r, b_type: bf8_r, c_type: f32_r, d_type: f32_r, compute_type: c_f32_r }
  - &f8_fnuz { a_type: f8_fnuz_r, b_type: f8_fnuz_r, c_type: f32_r, d_type: f32_r, compute_type: c_f32_r }
  - &bf8_fnuz { a_type: bf8_fnuz_r, b_type: bf8_fnuz_r, c_type: f32_r, d_type: f32_r, compute_type: c_f32_r }
  - &sixteen_bits [*half, *bf16]
  - &eight_bits [*int8_int32, *f8, *bf8, *f8_fnuz, *bf8_fnuz]
  - &transposes
    - { transA: N, transB: N }
    - { transA: N, transB: T }
    - { transA: T, transB: N }
    - { transA: T, transB: T }
  - &orders
    - { orderC: C, orderD: C }
    - { orderC: R, orderD: R }
  - &sizes
    - { M: 16, N: 16, K: 16 }
    - { M: 144, N: 48, K: 272 }
    - { M: 32, N: 48, K: 64, lda: 80, ldb: 67, ldc: 49, ldd: 49, ldg: 56 }
  - &activations
    - { activation_type: [none, abs, relu, sigmoid] }
    - { activation_type: clippedrelu, activation_arg1: 0.5, activation_arg2: [3, .inf] }
    - { activation_type: [gelu, leakyrelu], activation_arg1: 0.5 }
    - { activation_type: tanh, activation_arg1: 0.5, activation_arg2: 3 }

Tests:
- name: fp8_and_int32
  function: { spmm: *eight_bits }
  matrix_size: *sizes
  transA_transB: *transposes
  alpha_beta: [{ alpha: 1, beta: 0 }, { alpha: 0.5, beta: 3 }]

- name: fp8_and_int32_epilogue
  function: { spmm_batched: *eight_bits }
  arguments: *orders
  batch_count: 3
  beta: [-1, .NaN]
  alpha_vector_scaling: [false, true]
  bias_vector: true
  bias_stride: [0, -1, 64]
  activation_type: [none, relu]

- name: gate
  function: { spmm: *sixteen_bits }
  arguments: *orders
  matrix_size: *sizes
  beta: [0, 1]
  gate_residual: true

- name: gate_after_every_activation
  function: { spmm: *sixteen_bits }
  arguments: *activations
  initialization: [hpl, trig_float]
  norm_check: 1
  beta: 1
  alpha_vector_scaling: [false, true]
  bias_vector: true
  bias_type: [f32_r, bf16_r]
  gate_residual: true

- name: gate_fp8
  function: spmm_strided_batched
  precision:
    - { <<: *f8, gate_type: [f32_r, f8_r] }
    - { <<: *f8_fnuz, gate_type: [f32_r, f8_fnuz_r] }
  batch_count: 2
  stride_gate: [0, 3840, 4000]
  gate_residual: true

- name: in_place
  function: { spmm_batched: [*half, *bf16, *int8, *int8_int32, *f8] }
  arguments: *orders
  matrix_size: *sizes
  batch_count: [1, 2]
  beta: 3
  inEqualOut: true

- name: batch_strides
  function: { spmm_strided_batched: [*half, *int8] }
  batch_count: 3
  orderA: [C, R]
  orderB: [C, R]
  beta: 1
  stride_a: [0, 5000]
  stride_b: [0, 8000]
  stride_c: [0, 4000]
  stride_d: 4000

# Large enough for a GPU to take its fastest loop.
- name: many_tiles
  function: { spmm: [*half, *bf16, *int8_int32, *f8, *bf8] }
  arguments:
    - { orderC: C, orderD: C, inEqualOut: true, activation_type: relu }
    - { orderC: R, orderD: R, alpha_vector_scaling: true }
  M: 784
  N: 528
  K: 640
  beta: 3
  bias_vector: true

- name: many_tiles
  function: { spmm: [*bf16, *f8] }
  M: 528
  N: 784
  K: 640
  gate_residual: true

- name: prune_eight_bits
  function: { prune_batched: *eight_bits, compress_batched: *eight_bits }
  batch_count: 2
  initialization: [rand_int, hpl]
  prune_algo: [0, 1]
...
