"""Sentences in several scripts, for tests of tokenizers and masking. A `|` marks a word boundary without a space."""

import random
from pathlib import Path

SENTENCES = {
    "hindi": ["बगीचे में फूल खिले हैं।", "बाज़ार से फल लाना है।", "उसका काम कम नहीं है।", "कुल मिलाकर कल अच्छा था।"],
    "japanese": [
        "学校|の|かぎ|を|探す|。",
        "秋|の|かき|を|買う|。",
        "バス|で|公園|へ|行く|。",
        "友達|に|パス|を|渡す|。",
    ],
    "thai": ["แม่|ซื้อ|ข้าว|ที่|ตลาด", "แมว|สี|ขาว|นอน|ใน|บ้าน", "ครู|อ่าน|ข่าว|ใน|โรงเรียน", "เรา|ชอบ|อากาศ|เย็น"],
    "french": [
        "Il pêche près de la côte.",
        "Le péché a une cote élevée.",
        "Où est le mur ?",
        "Le fruit est mûr ou non.",
    ],
    "chinese": ["学生|喜欢|音乐|。", "医生|今天|休息|。", "我们|明天|参观|工厂|。", "孩子|正在|学习|历史|。"],
    "korean": ["학생이 음악을 듣는다.", "의사가 오늘 쉰다.", "바다에 배가 있다.", "비가 많이 온다."],
}


def write_corpus(sentences, separator="\n", sentence_count=6):
    """Write 60 documents, each of `sentence_count` random `sentences` joined by `separator`, and return the path."""
    rng = random.Random(0)
    documents = [separator.join(rng.choices(sentences, k=sentence_count)).replace("|", "") for _ in range(60)]
    Path("corpus.txt").write_text("\n\n".join(documents) + "\n")
    return "corpus.txt"
