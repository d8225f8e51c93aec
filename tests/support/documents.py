"""The same texts in each data file format."""

import csv
import io
import json

from qexport.config.schema import Data
from qexport.data.readers import read_documents

TEXTS = ['Première ligne, "citée"; fin.\nSecond line', "日本語のテキスト", "[not json"]
CHAT = [{"role": "user", "content": "Hi"}, {"role": "assistant", "content": "Hello"}]


def read(path, **options):
    return list(read_documents(Data(data=str(path), **options), "calibration.data", 1 << 20))


def as_csv(delimiter=",", header=("id", "text")):
    stream = io.StringIO()
    csv.writer(stream, delimiter=delimiter, lineterminator="\n").writerows(
        [header, *enumerate(TEXTS)]
    )
    return stream.getvalue()


FILES = {
    "a.jsonl": "".join(json.dumps({"id": 1, "text": text}) + "\n\n" for text in TEXTS),
    "b.JSON": json.dumps([{"Text": text} for text in TEXTS], indent=2, ensure_ascii=False),
    "c.json": json.dumps(TEXTS),
    "d.json": json.dumps({"version": 1, "data": [{"text": text} for text in TEXTS]}),
    "e.csv": as_csv(),
    "f.csv": "Exported, today\n\n" + as_csv(";", ("ID", " Text ")) + ";\n",
    "g.tsv": as_csv("\t"),
    "h.csv": as_csv().replace("0,", "0, ").replace("1,", "1, "),
    "i.jsonl": "".join(json.dumps({"body": text}) + "\n{}\n" for text in TEXTS),
}
