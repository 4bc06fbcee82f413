"""The commands that move a model between frameworks: `export` and `import`."""


def export(
    model: str, /, output: str, onnx: bool = False, hub_model_id: str | None = None, hub_private: bool = True
) -> None:
    """Writes a PyTorch export.

    Args:
        model: The folder of a saved model, of a checkpoint or of a run.
        output: The folder to write.
        onnx: Also write ONNX graphs, with which the export scores without JAX or PyTorch.
        hub_model_id: Also upload it to this repository on the Hugging Face Hub.
        hub_private: A vocabulary holds values from your data, so the repository is private unless you say otherwise.
    """
    from jaxdomain.converting import export_to_torch

    print(export_to_torch(model, output, onnx=onnx, hub_model_id=hub_model_id, hub_private=hub_private))


def import_(export: str, /, output: str, seen_until: str | None = None, layers_only: bool = False) -> None:
    """Writes a saved model.

    Args:
        export: The folder of an export, whose weights may have been trained further.
        output: The folder to write.
        seen_until: For weights whose training left no record: all that they saw lay before this date.
        layers_only: Confirms that only the stock Transformer was trained, which is all that save_pretrained writes.
    """
    from jaxdomain.converting import import_from_torch

    print(import_from_torch(export, output, seen_until=seen_until, layers_only=layers_only))
