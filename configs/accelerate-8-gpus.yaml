# For `accelerate launch --config_file`. It only starts the processes: sharding and precision are `lasar train`'s settings.
compute_environment: LOCAL_MACHINE
distributed_type: MULTI_GPU
num_machines: 1
num_processes: 8
mixed_precision: "no"
