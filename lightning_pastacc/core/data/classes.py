"""Checking that the past's data sets number their classes alike."""

from collections.abc import Iterator, Mapping
from typing import Any

from torch.utils.data import ConcatDataset, Subset


def require_one_numbering(datasets: Mapping[str, Any]) -> None:
    """Refuse data sets that give one class two labels, or one label to two classes.

    Only the user knows which numbering the model was trained on.
    """
    seen: dict[tuple[str, Any], tuple[str, Any, int]] = {}
    for name, dataset in datasets.items():
        for class_name, label in _numbering(dataset):
            for key in (("class", class_name), ("label", label)):
                other, other_class, other_label = seen.setdefault(key, (name, class_name, label))
                if (other_class, other_label) != (class_name, label):
                    raise ValueError(
                        f"The past numbers its classes in two ways: {other_class!r} is {other_label} in {other!r}, and "
                        f"{class_name!r} is {label} in {name!r}. Bring both to the model's labels, with a "
                        "target_transform or, for a Hugging Face data set, align_labels_with_mapping."
                    )


def _numbering(dataset: Any) -> Iterator[tuple[Any, int]]:
    """(class name, label) as torchvision or Hugging Face states them, unless a transform may change the labels."""
    if isinstance(dataset, Subset | ConcatDataset):
        for part in dataset.datasets if isinstance(dataset, ConcatDataset) else [dataset.dataset]:
            yield from _numbering(part)
    elif isinstance(getattr(dataset, "class_to_idx", None), Mapping):
        if getattr(dataset, "target_transform", None) is None:
            yield from dataset.class_to_idx.items()
    elif isinstance(features := getattr(dataset, "features", None), Mapping):
        names = getattr(features.get("labels", features.get("label")), "names", ())
        yield from ((name, label) for label, name in enumerate(names))
