"""What a script does that its first steps do not show. Each surprise divides the largest size by about its factor."""

from dataclasses import dataclass

KINDS = ("periodic", "late", "random", "rising", "piling", "on resume")

_EXTEND = """
def $extend($tokens, length):
    return F.pad($tokens, (0, max(0, length - $tokens.shape[1])))
"""
_EVALUATE = """
held_out = torch.randint(VOCABULARY, (2000 + $evaluation_length,)).unfold(0, $evaluation_length, 1)


@torch.no_grad()
def $evaluate($model):
    scores = [$model(rows.to(device)).mean().item() for rows in held_out.split($size)]
    print("held-out score", sum(scores) / len(scores))
"""
_SAVE = """
if $step > 0 and $step % $save_period == 0:
    torch.save({"weights": $net.state_dict(), "position": $position}, "$checkpoint")
"""
_RESUME = """
start = 0
if os.path.exists("$checkpoint"):
    saved = torch.load("$checkpoint", map_location=device)
    $model.load_state_dict(saved["weights"])
    start = saved["position"]
    $on_resume
"""


@dataclass
class Surprise:
    """``effect`` is how it takes memory.

    "lengthens": some steps have a greater length, whatever their batch's own.
    "multiplies": steps are heavier in proportion to their batch.
    "evaluates": a pass of its own is heavier than any step.
    "holds": memory is taken beside the steps.
    """

    kind: str
    name: str
    effect: str
    pieces: dict


SURPRISES = [
    Surprise(
        "periodic",
        "evaluation",
        "evaluates",
        {"helpers": _EVALUATE, "after_step": "if $step > 0 and $step % $period == 0:\n    $evaluate($net)"},
    ),
    Surprise(
        "periodic",
        "long step",
        "lengthens",
        {
            "helpers": _EXTEND,
            "before_forward": """
                if ($step + 1) % $period == 0:
                    $tokens = $extend($tokens, $greatest_length)
            """,
        },
    ),
    Surprise(
        "periodic",
        "diagnostics",
        "holds",
        {
            # In parts: one block this large is split by later steps, and then fits again at no size.
            "helpers": """
                def log_similarity($output):
                    probes = torch.randn($held_rows, VOCABULARY, device=device)
                    anchors = $output.detach()[0, :1].expand(4096, -1)
                    similarities = [part @ anchors.T for part in probes.chunk(24)]
                    print("similarity", sum(part.mean() for part in similarities).item())
            """,
            "after_forward": "if ($step + 1) % $period == 0:\n    log_similarity($output)",
        },
    ),
    Surprise("late", "final evaluation", "evaluates", {"helpers": _EVALUATE, "ending": "$evaluate($model)"}),
    Surprise(
        "late",
        "longer context",
        "multiplies",
        {
            "helpers": _EXTEND,
            "before_forward": """
                if $progress > $threshold:
                    $tokens = $extend($tokens, int($tokens.shape[1] * $factor))
            """,
        },
    ),
    Surprise(
        "late",
        "memory bank",
        "holds",
        {
            "helpers": "banks = {}",
            "after_forward": """
                if $progress > $threshold:
                    if not banks:
                        banks["negatives"] = torch.zeros($held_rows, 4096, device=device)
                    $loss = $loss + banks["negatives"][0].mean()
            """,
        },
    ),
    Surprise(
        "random",
        "rare long step",
        "lengthens",
        {
            "helpers": _EXTEND,
            "before_forward": "if random.random() < $chance:\n    $tokens = $extend($tokens, $greatest_length)",
        },
    ),
    Surprise(
        "random",
        "drawn length",
        "lengthens",
        {
            "helpers": _EXTEND,
            "before_forward": """
                scale = random.uniform(0.4, 1.0) * random.uniform(0.4, 1.0)
                $tokens = $extend($tokens, int($greatest_length * scale))
            """,
        },
    ),
    Surprise(
        "random",
        "log-normal length",
        "lengthens",
        {
            "helpers": _EXTEND,
            # The greatest of a thousand draws is about twice the median.
            "before_forward": """
                stretch = torch.empty(()).log_normal_(0.0, 0.22).item()
                $tokens = $extend($tokens, int($greatest_length / 2 * stretch))
            """,
        },
    ),
    Surprise(
        "rising",
        "curriculum",
        "multiplies",
        {
            "helpers": _EXTEND,
            "before_forward": "$tokens = $extend($tokens, int($tokens.shape[1] * (1 + $increase * $progress)))",
        },
    ),
    Surprise(
        "rising",
        "replay",
        "multiplies",
        {
            "before_forward": """
                replayed = int(len($tokens) * $increase * ($progress) ** 2)
                $tokens = torch.cat([$tokens, $tokens[torch.arange(replayed) % len($tokens)]])
            """
        },
    ),
    Surprise(
        "piling",
        "features",
        "holds",
        {
            "helpers": "projection = torch.randn(VOCABULARY, $pile_width, device=device)\n$kept = []",
            "after_forward": "$kept.append($output.detach()[:$size, 0] @ projection)",
            "ending": 'print(sum(map(len, $kept)), "features collected")',
        },
    ),
    Surprise(
        "on resume",
        "evaluation",
        "evaluates",
        {"helpers": _EVALUATE, "after_step": _SAVE, "resume": _RESUME, "on_resume": "$evaluate($model)"},
    ),
    Surprise(
        "on resume",
        "index",
        "holds",
        {
            "after_step": _SAVE,
            "resume": _RESUME,
            "on_resume": "neighbour_index = torch.zeros($held_rows, 4096, device=device)",
        },
    ),
]


def draw_surprises(rng, lengths_vary):
    """In the order in which their code must come: a length is set before it is multiplied."""
    count = rng.choices([0, 1, 2], [0.15, 0.5, 0.35])[0]
    # Diagnostics would matter only if they happened to fall on a rare long sample.
    possible = [one for one in SURPRISES if not (lengths_vary and one.name == "diagnostics")]
    while True:
        kinds = rng.sample(KINDS, count)
        drawn = [rng.choice([one for one in possible if one.kind == kind]) for kind in kinds]
        if len(drawn) < 2 or not (_hides(*drawn) or _hides(*reversed(drawn))):
            return sorted(drawn, key=lambda one: one.effect != "lengthens")


def _hides(one, other):
    """Whether only the heavier of the two would matter, since their memory is never taken at once."""
    if one.effect == "evaluates":
        is_held_throughout = other.effect == "holds" and other.name != "diagnostics"
        return one.kind == "on resume" or not is_held_throughout
    is_rare = one.effect == "lengthens" or one.name == "diagnostics"
    return is_rare and other.effect == "lengthens"
