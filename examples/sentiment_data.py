"""Reads a label/text TSV into padded batches of token ids."""

import codecs
import collections
import re
from pathlib import Path

import numpy as np

Batch = dict[str, np.ndarray]
PAD, UNKNOWN = 0, 1
_LABELS = {"0": 0, "1": 1, "0.0": 0, "1.0": 1}


def _unquoted(field: str) -> str:
    """Spreadsheets put quotes round a field and double those inside. Any other quote is part of the text."""
    field = field.strip()
    return field[1:-1].replace('""', '"').strip() if re.fullmatch(r'"(?:[^"]|"")*"', field) else field


def read_tsv(path: str | Path) -> list[tuple[int, str]]:
    """The (label, text) pairs of a file whose header names the columns `label` and `text`."""
    raw = Path(path).read_bytes()
    try:
        content = raw.decode("utf-16" if raw.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)) else "utf-8-sig")
    except UnicodeDecodeError as error:
        line = raw.count(b"\n", 0, error.start) + 1
        raise ValueError(f"{path}, line {line}: the text is not UTF-8. Save the file as UTF-8.") from None
    lines = enumerate(re.split(r"\r\n|\r|\n", content), start=1)
    rows = [(number, [_unquoted(field) for field in line.split("\t")]) for number, line in lines]
    rows = [(number, fields) for number, fields in rows if any(fields)]
    header = [name.lower() for name in rows[0][1]] if rows else []
    if header.count("label") != 1 or header.count("text") != 1:
        raise ValueError(f"{path} must start with the tab-separated column names label and text, not {header}.")
    examples = []
    for number, fields in rows[1:]:
        row = dict(zip(header, fields, strict=False))
        if any(fields[len(header) :]) or not row.get("text"):
            raise ValueError(f"{path}, line {number}: expected the fields {header} with some text, not {fields}.")
        if row.get("label") not in _LABELS:
            raise ValueError(f"{path}, line {number}: the label must be 0 or 1, not {row.get('label')!r}.")
        examples.append((_LABELS[row["label"]], row["text"]))
    return examples


def load(path: str | Path, max_length: int, seed: int) -> tuple[Batch, Batch, int]:
    """A shuffled training set, a test set of a tenth of the file, and the size of the vocabulary."""
    examples = read_tsv(path)
    if len(examples) < 10:
        raise ValueError(f"{path} has {len(examples)} examples, and at least 10 are needed.")
    examples = [examples[index] for index in np.random.default_rng(seed).permutation(len(examples))]
    sentences = [text.lower().split()[:max_length] for _, text in examples]
    held_out = len(examples) // 10
    counts = collections.Counter(word for sentence in sentences[held_out:] for word in sentence)
    ids = {word: index for index, word in enumerate((word for word, n in counts.items() if n > 1), start=UNKNOWN + 1)}
    inputs = np.full((len(sentences), max_length), PAD, np.int32)
    for row, sentence in zip(inputs, sentences, strict=True):
        row[: len(sentence)] = [ids.get(word, UNKNOWN) for word in sentence]
    data = {
        "inputs": inputs,
        "labels": np.array([label for label, _ in examples], np.int32),
        "index": np.array([len(sentence) for sentence in sentences], np.int32),
    }
    train, test = ({key: x[rows] for key, x in data.items()} for rows in (slice(held_out, None), slice(held_out)))
    return train, test, len(ids) + 2


def batches(data: Batch, order: np.ndarray, size: int) -> list[Batch]:
    return [{key: x[order[start : start + size]] for key, x in data.items()} for start in range(0, len(order), size)]
