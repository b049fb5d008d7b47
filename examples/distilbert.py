"""Fine-tunes pretrained DistilBERT on sentences labelled 0 or 1, with `auto` as the only added line.

python examples/distilbert.py --data reviews.tsv

It needs the `hub` extra, and downloads the model (270 MB) from Hugging Face.
"""

import keras
import keras_hub
import numpy as np
from absl import app, flags

import sentiment_data
from oscilloscope import auto

PRESET = "hf://distilbert/distilbert-base-uncased"
BATCH, LENGTH, RATE = 16, 48, 3e-5
Data = tuple[dict[str, np.ndarray], np.ndarray]


def load(path: str, steps: int, preset: str = PRESET) -> tuple[Data, Data]:
    """The tokens and labels of as many batches as there are steps, and of up to 20 further ones to validate on."""
    examples = sentiment_data.read_tsv(path)
    held_out = min(20 * BATCH, len(examples) // 10)
    chosen = np.random.default_rng(0).permutation(len(examples))[: held_out + steps * BATCH]
    labels, texts = zip(*(examples[index] for index in chosen), strict=True)
    tokenize = keras_hub.models.DistilBertTextClassifierPreprocessor.from_preset(preset, sequence_length=LENGTH)
    tokens = {key: np.asarray(x) for key, x in tokenize(list(texts)).items()}

    def part(rows: slice) -> Data:
        return {key: x[rows] for key, x in tokens.items()}, np.array(labels[rows])

    return part(slice(held_out, None)), part(slice(held_out))


def classifier(preset: str = PRESET) -> keras.Model:
    keras.utils.set_random_seed(0)
    model = keras_hub.models.DistilBertTextClassifier.from_preset(preset, num_classes=2, preprocessor=None)
    loss = keras.losses.SparseCategoricalCrossentropy(from_logits=True)
    model.compile(keras.optimizers.AdamW(RATE), loss, metrics=["accuracy"])
    return model


def main(_: list[str]) -> None:
    options = flags.FLAGS
    train, validation = load(options.data, options.steps, options.preset)
    callback = auto.keras_callback(run_name="distilbert")
    classifier(options.preset).fit(*train, BATCH, validation_data=validation, shuffle=False, callbacks=[callback])
    print(f"run: {callback.run.directory}")


if __name__ == "__main__":
    flags.DEFINE_string("data", None, "A TSV with the columns label (0 or 1) and text.", required=True)
    flags.DEFINE_integer("steps", 200, "The most batches to train on.", lower_bound=1)
    flags.DEFINE_string("preset", PRESET, "Where the pretrained model is: a name on a hub, or a folder.")
    app.run(main)
