#!/bin/bash
#SBATCH --nodes=4
#SBATCH --gpus-per-node=8
set -euo pipefail

SIZE=${SIZE:-8b}
TP=2; PP=2
case "$SIZE" in
  8b|8B) LAYERS=32 HIDDEN=4096 FFN=14336 ;;
  70b) LAYERS=80 HIDDEN=8192 FFN=28672 ;;
  *) echo "no such size"; exit 1 ;;
esac
GPUS=$((SLURM_NNODES * 8))

MODEL=(
  --num-layers "$LAYERS" --hidden-size ${HIDDEN}  # the model's shape (it's Llama's)
  --ffn-hidden-size $FFN --num-attention-heads $((HIDDEN / 128))
  --group-query-attention --num-query-groups 8
  # --num-experts 8
  --swiglu --normalization RMSNorm --position-embedding-type rope
  --disable-bias-linear --untie-embeddings-and-output-weights
  --vocab-size 128256 --attention-dropout 0.0 --hidden-dropout 0.0
)
LAYOUT="--tensor-model-parallel-size $TP \
  --pipeline-model-parallel-size=$PP --num-layers-per-virtual-pipeline-stage 8"
if [ "$TP" -gt 1 ]; then
  LAYOUT="$LAYOUT --sequence-parallel"
fi
MODEL+=(--seq-length 8192 --bf16)

mkdir -p "$1" && srun torchrun --nproc_per_node $SLURM_GPUS_PER_NODE --nnodes $SLURM_NNODES \
  --master_addr "$(hostname)" pretrain_gpt.py "${MODEL[@]}" $LAYOUT \
  --micro-batch-size 1 --global-batch-size $((GPUS / (TP * PP) * 4)) \
  --use-distributed-optimizer --overlap-grad-reduce --overlap-param-gather \
  --manual-gc --lr 3e-4 --save "$1/checkpoints" 2>&1 | tee "$1/log.txt"
