def get_tensor(input, model_path=None):
    """A name is read from the model's folder, for which a dictionary stands here."""
    return model_path[input] if isinstance(input, str) else input
