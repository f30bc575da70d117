# LoRA on an 8B model in bf16.
# For one 24 GB card: hf-pack train --config lora-8b.yaml --dataset YOURS
model_name_or_path: Qwen/Qwen3-8B
dataset: trl-lib/Capybara
max_length: 4096
overlong: drop  # longer examples are left out, and counted
packing_ratio: auto  # a batch is one row of max_length tokens
per_device_train_batch_size: 1
gradient_accumulation_steps: 4
learning_rate: 2.0e-4
merge: true
lora_r: 16
lora_alpha: 32
bf16: true
memory_limit: 24GiB
num_train_epochs: 1
lr_scheduler_type: cosine
warmup_steps: 0.03
output_dir: outputs/lora-8b
