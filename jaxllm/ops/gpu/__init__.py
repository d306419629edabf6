"""The ops on a GPU."""

COMPILER_OPTIONS = {
    # A whole burst, with its loop and its branches, is launched as one CUDA graph.
    "xla_gpu_graph_min_graph_size": 1,
    "xla_gpu_enable_command_buffer": "FUSION,CUBLAS,CUBLASLT,CUDNN,CUSTOM_CALL,CONDITIONAL,WHILE,DYNAMIC_SLICE_FUSION",
    # XLA would join small matrices that share an input by copying them in every step.
    "xla_gpu_dot_merger_threshold_mb": 0,
}
