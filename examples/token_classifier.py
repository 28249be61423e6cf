"""Evaluate a tiny token classifier with Hugging Face's Trainer. Padding has the label -100."""

import tempfile

import torch
from transformers import BertConfig, BertForTokenClassification, Trainer, TrainingArguments

from gpumetrics.pytorch import compute_metrics

torch.manual_seed(0)
size = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "vocab_size": 50}
model = BertForTokenClassification(BertConfig(**size, num_attention_heads=2, num_labels=5))
tokens = torch.randint(50, (37, 12))
labels = torch.where(torch.arange(12) < torch.randint(3, 13, (37, 1)), tokens % 5, -100)
sentences = [
    {"input_ids": ids, "labels": token_labels}
    for ids, token_labels in zip(tokens, labels, strict=True)
]


def evaluate(**arguments):
    with tempfile.TemporaryDirectory() as directory:
        trainer = Trainer(
            model,
            TrainingArguments(directory, use_cpu=True, report_to=[], **arguments),
            compute_metrics=compute_metrics(["accuracy", "f1", "roc_auc", "log_loss"]),
        )
        return trainer.evaluate(sentences)


if __name__ == "__main__":
    # With batch_eval_metrics, the Trainer keeps no logits.
    print(evaluate(batch_eval_metrics=True))
