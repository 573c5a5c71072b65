"""Prototxt files from public repositories, with what real Caffe makes of each."""

import csv

from support.peers import external_data


def corpus_entries():
    """The rows of the index. "path" is where the file lies."""
    corpus = external_data() / "corpus"
    with open(corpus / "INDEX.tsv", encoding="utf-8") as file:
        rows = list(csv.DictReader(file, delimiter="\t"))
    return [row | {"path": corpus / row["file"]} for row in rows]
