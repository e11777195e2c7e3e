"""Checking that the past's data sets number their classes alike."""

from collections.abc import Iterator, Mapping
from typing import Any

from torch.utils.data import ConcatDataset, Subset

# For each ("class", its name) and ("label", its number): (the first data set to state it, the name, the number).
type Numbering = dict[tuple[str, Any], tuple[str, Any, int]]


def one_numbering(earlier: Numbering, datasets: Mapping[str, Any]) -> Numbering:
    """A numbering with these data sets' added. It refuses two labels for one class, or two classes for one label.

    Only the user knows which numbering the model was trained on.
    """
    seen = dict(earlier)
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
    return seen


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
