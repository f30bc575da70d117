# DPO with LoRA on an 8B model in bf16. max_length limits each side of a pair.
# For one 24 GB card: hf-pack train --config dpo-8b.yaml --dataset YOURS
model_name_or_path: Qwen/Qwen3-8B
dataset: trl-lib/ultrafeedback_binarized
objective: dpo
preference_beta: 0.1
max_length: 2048
overlong: drop  # longer examples are left out, and counted
per_device_train_batch_size: 32
learning_rate: 1.0e-5
lora_r: 16
lora_alpha: 32
bf16: true
memory_limit: 24GiB
num_train_epochs: 1
lr_scheduler_type: cosine
warmup_steps: 0.03
output_dir: outputs/dpo-8b
