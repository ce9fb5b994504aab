"""make chart-data: writes the parts of the chart that follow from the code, so that the chart has no policy logic."""

import json
import re
from pathlib import Path
from typing import Any

from webhook import __version__
from webhook.decision.fence import fence_around
from webhook.documents.writer import as_yaml
from webhook.kube.selectors import ANYWHERE, REQUIRED
from webhook.policy.model import EXCLUDED_NAMESPACES, Policy
from webhook.policy.settings import PolicySettings

CHART = Path(__file__).parent.parent / "charts" / "accelgate"


def built_in_data() -> str:
    policy = Policy()
    fence = fence_around(policy, policy.index.selected(ANYWHERE).possibly)
    data = {
        "excludedNamespaces": list(EXCLUDED_NAMESPACES),
        "affinity": {"nodeAffinity": {REQUIRED: {"nodeSelectorTerms": fence.added_to(None)}}},
    }
    return "# Written by `make chart-data` from webhook/policy. Don't edit.\n" + as_yaml(data)


def policy_schema() -> str:
    """Without references or prose, and with null allowed for an optional key, which the server reads as absent."""
    schema = PolicySettings.model_json_schema()

    def plain(part: Any, nullable: bool = False) -> Any:
        if not isinstance(part, dict):
            return part
        part = schema["$defs"][part["$ref"].rpartition("/")[2]] if "$ref" in part else part
        kept = {
            key: plain(value) for key, value in part.items() if key not in ("$defs", "title", "description", "default")
        }
        if "properties" in part:
            optional = part["properties"].keys() - part.get("required", ())
            kept["properties"] = {key: plain(value, key in optional) for key, value in part["properties"].items()}
        if "patternProperties" in part:  # with this, a key that doesn't match would pass unchecked
            [(pattern, values)] = kept.pop("patternProperties").items()
            kept |= {"propertyNames": {"pattern": pattern}, "additionalProperties": values}
        if nullable and kept.get("type") in ("array", "object"):
            kept["type"] = [kept["type"], "null"]
        return kept

    return json.dumps(plain(schema))


def values_schema() -> str:
    """The policy's line is generated, and the rest is written by hand."""
    start = '    "policy": '
    lines = (CHART / "values.schema.json").read_text().splitlines(keepends=True)
    return "".join(f"{start}{policy_schema()},\n" if line.startswith(start) else line for line in lines)


def chart_metadata() -> str:
    return re.sub(r"(?m)^(version|appVersion): .*", rf"\1: {__version__}", (CHART / "Chart.yaml").read_text())


def generated_files() -> dict[Path, str]:
    return {
        CHART / "Chart.yaml": chart_metadata(),
        CHART / "files" / "builtin.yaml": built_in_data(),
        CHART / "values.schema.json": values_schema(),
    }


if __name__ == "__main__":
    for path, text in generated_files().items():
        path.write_text(text)
