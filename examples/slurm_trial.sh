#!/bin/bash
# One trial as a Slurm job. In a config:
#
#   trainer:
#     submit: [sbatch, --job-name, "{name}", --output, "{folder}/slurm.log", examples/slurm_trial.sh, "{folder}"]
#
#SBATCH --gpus=1
#SBATCH --time=02:00:00
set -euo pipefail

python "${TRAINER:-examples/transformers_trainer.py}" "$1" > "$1/result.partial"
mv "$1/result.partial" "$1/result.json"
