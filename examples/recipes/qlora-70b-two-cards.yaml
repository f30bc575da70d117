# QLoRA on a 70B model, sharded by FSDP2. The shards wait in about 40 GiB of RAM, and each card gathers a layer at a time.
# For two 24 GB cards: accelerate launch --num_processes 2 -m hf_pack train qlora-70b-two-cards.yaml --dataset YOURS
model_name_or_path: meta-llama/Llama-3.3-70B-Instruct
dataset: trl-lib/Capybara
load_in_4bit: true
fsdp: true
fsdp_config: {cpu_offload: true}
max_length: 4096
overlong: drop  # longer examples are left out, and counted
packing_ratio: auto  # a batch is one row of max_length tokens
per_device_train_batch_size: 1
learning_rate: 1.0e-4
lora_r: 16
lora_alpha: 32
bf16: true
memory_limit: 24GiB
num_train_epochs: 1
lr_scheduler_type: cosine
warmup_steps: 0.03
output_dir: outputs/qlora-70b
