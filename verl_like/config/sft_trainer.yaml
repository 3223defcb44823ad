algorithm: sft
