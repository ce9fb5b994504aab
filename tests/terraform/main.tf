variable "token" {
  default   = "hush-token"
  sensitive = true
}

locals {
  tag  = "k8s.io/cluster-autoscaler/node-template"
  role = "arn:aws:iam::123456789012:role/node"
}

resource "terraform_data" "late" {
  input = "research"
}

resource "aws_vpc" "main" {
  cidr_block = "10.0.0.0/16"
}

resource "aws_subnet" "main" {
  vpc_id            = aws_vpc.main.id
  cidr_block        = "10.0.0.0/24"
  availability_zone = "us-east-1a"
}

resource "aws_eks_cluster" "main" {
  name     = "main"
  role_arn = local.role
  vpc_config {
    subnet_ids = [aws_subnet.main.id]
  }
}

resource "aws_eks_node_group" "inference" {
  cluster_name    = aws_eks_cluster.main.name
  node_group_name = "inference"
  node_role_arn   = local.role
  subnet_ids      = [aws_subnet.main.id]
  instance_types  = ["inf2.xlarge"]
  labels          = { role = "neuron", owner = tostring(terraform_data.late.output), license = var.token }
  tags            = { "${local.tag}/resources/aws.amazon.com/neuron" = "1", note = "hush-tag" }
  taint {
    key    = "aws.amazon.com/neuron"
    value  = "true"
    effect = "NO_SCHEDULE"
  }
  scaling_config {
    min_size     = 0
    desired_size = 0
    max_size     = 2
  }
}

resource "aws_autoscaling_group_tag" "cores" {
  autoscaling_group_name = aws_eks_node_group.inference.resources[0].autoscaling_groups[0].name
  tag {
    key                 = "${local.tag}/resources/aws.amazon.com/neuroncore"
    value               = "2"
    propagate_at_launch = false
  }
}

module "cluster" {
  source  = "./modules/cluster"
  name    = aws_eks_cluster.main.name
  role    = local.role
  subnets = [aws_subnet.main.id]
}

resource "kubernetes_manifest" "l4" {
  manifest = {
    apiVersion = "karpenter.sh/v1"
    kind       = "NodePool"
    metadata   = { name = "l4" }
    spec = {
      template = {
        spec = {
          nodeClassRef = { group = "karpenter.k8s.aws", kind = "EC2NodeClass", name = "gpu" }
          requirements = [{ key = "node.kubernetes.io/instance-type", operator = "In", values = ["g6.xlarge"] }]
          taints = [
            { key = "nvidia.com/gpu", value = "true", effect = "NoSchedule" },
            { key = "team", value = terraform_data.late.output, effect = "NoSchedule" },
          ]
        }
      }
    }
  }
}

resource "kubectl_manifest" "l40s" {
  yaml_body = <<-YAML
    apiVersion: karpenter.sh/v1
    kind: NodePool
    metadata: {name: l40s}
    spec:
      template:
        spec:
          nodeClassRef: {group: karpenter.k8s.aws, kind: EC2NodeClass, name: gpu}
          requirements: [{key: node.kubernetes.io/instance-type, operator: In, values: [g6e.xlarge]}]
          taints: [{key: nvidia.com/gpu, effect: NoSchedule}]
  YAML
}

resource "kubectl_manifest" "late" {
  yaml_body = <<-YAML
    apiVersion: v1
    kind: ConfigMap
    metadata: {name: ${terraform_data.late.output}, namespace: default}
    data: {password: hush-manifest}
  YAML
}
