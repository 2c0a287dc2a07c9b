compute_environment: LOCAL_MACHINE
debug: false
distributed_type: TP
downcast_bf16: 'no'
enable_cpu_affinity: false
machine_rank: 0
main_training_function: main
mixed_precision: 'no'
num_machines: 1
num_processes: 1
rdzv_backend: static
same_network: true
tp_config:
  tp_size: 1
tpu_env: []
tpu_use_cluster: false
tpu_use_sudo: false
use_cpu: false
