"""The default model: linear constraints where the logs show them, and an ensemble of Transformers for the rest."""
