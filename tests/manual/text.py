from pathlib import Path

import reading


def prepare():
    pair = reading.classifier("distilbert/distilbert-base-uncased-finetuned-sst-2-english")
    reading.classifier("sentence-transformers/paraphrase-MiniLM-L6-v2")
    texts = reading.sentences(4)
    rows = [f"{text}\t{label}\n" for text, label in zip(texts, reading.classify(pair, texts), strict=True)]
    Path("reviews.tsv").write_text("sentence\tlabel\n" + "".join(rows))


def check(names):
    result = names["result"]
    assert result.status.tolist() == ["broken", "broken"] and result.rows.distance.tolist() == [1, 4]
    assert Path("text-run/adversarial/texts.csv").is_file()
