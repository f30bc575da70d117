# QLoRA on an 8B model with examples of up to 100,000 tokens. It needs about 32 GiB of free RAM.
# For one 24 GB card: hf-pack train --config long-context.yaml --dataset YOURS
model_name_or_path: meta-llama/Llama-3.1-8B-Instruct
dataset: zai-org/LongAlign-10k
load_in_4bit: true
max_length: 100000
overlong: drop  # longer examples are left out, and counted
packing_ratio: auto  # a batch is one row of max_length tokens
per_device_train_batch_size: 1
gradient_accumulation_steps: 1
learning_rate: 1.0e-4
lora_r: 16
lora_alpha: 32
bf16: true
memory_limit: 24GiB
num_train_epochs: 1
lr_scheduler_type: cosine
warmup_steps: 0.03
output_dir: outputs/long-context
