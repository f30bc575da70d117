# LoRA on a small vision-language model, with its tower frozen. It also runs on a CPU.
# For one 24 GB card: hf-pack train --config charts.yaml --dataset YOURS
model_name_or_path: HuggingFaceTB/SmolVLM-256M-Instruct
dataset: chartinsights.jsonl  # an image, a question and an answer on each line
processor_kwargs: {size: {longest_edge: 512}}  # one tile for each chart. 2048, the default, shows finer print.
group_by_prefix: true  # the questions on one chart share an update, in which the chart is computed once
max_length: 2048
per_device_train_batch_size: 8
num_train_epochs: 1
predict_with_generate: true  # for the exact match on held-out charts
generation_max_new_tokens: 16
merge: true
memory_limit: 24GiB
output_dir: outputs/charts
