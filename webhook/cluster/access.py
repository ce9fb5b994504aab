"""Asks the API server whose a token is, and whether that user may read a path."""

from enum import Enum, auto

from webhook.cluster.client import Cluster
from webhook.kube import dig

_TOKEN_REVIEWS = "/apis/authentication.k8s.io/v1/tokenreviews"
_ACCESS_REVIEWS = "/apis/authorization.k8s.io/v1/subjectaccessreviews"
_CALL_SECONDS = 4  # both calls fit in the ten seconds that Prometheus gives a scrape


class Access(Enum):
    ALLOWED = auto()
    UNAUTHENTICATED = auto()
    FORBIDDEN = auto()


def review_access(cluster: Cluster, token: str, path: str) -> Access:
    """Make a TokenReview and, for a good token, a SubjectAccessReview of `get` on the path as a nonResourceURL."""
    token_review = cluster.call("POST", _TOKEN_REVIEWS, {"spec": {"token": token}}, _CALL_SECONDS)
    if dig(token_review, "status", "authenticated") is not True:
        return Access.UNAUTHENTICATED

    user = token_review["status"]["user"]
    question = {
        "user": user.get("username", ""),
        "uid": user.get("uid", ""),
        "groups": user.get("groups", []),
        "extra": user.get("extra", {}),
        "nonResourceAttributes": {"verb": "get", "path": path},
    }
    access_review = cluster.call("POST", _ACCESS_REVIEWS, {"spec": question}, _CALL_SECONDS)
    return Access.ALLOWED if dig(access_review, "status", "allowed") is True else Access.FORBIDDEN
