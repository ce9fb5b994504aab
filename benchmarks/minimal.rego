# The least that a policy engine could do: one toleration and one affinity for a pod with a GPU limit.
package system

default outcome := {}

outcome := {"patchType": "JSONPatch", "patch": base64.encode(json.marshal(patch))} if {
	some container in input.request.object.spec.containers
	container.resources.limits["nvidia.com/gpu"]
}

patch := [
	{"op": "add", "path": "/spec/tolerations/-", "value": {"key": "nvidia.com/gpu", "operator": "Exists"}},
	{"op": "add", "path": "/spec/affinity", "value": {"nodeAffinity": {"requiredDuringSchedulingIgnoredDuringExecution": {
		"nodeSelectorTerms": [{"matchExpressions": [{"key": "pool", "operator": "In", "values": ["gpu-0"]}]}],
	}}}},
]

main := {
	"apiVersion": "admission.k8s.io/v1",
	"kind": "AdmissionReview",
	"response": object.union({"uid": input.request.uid, "allowed": true}, outcome),
}
