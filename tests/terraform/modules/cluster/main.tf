variable "name" {}
variable "role" {}
variable "subnets" {}

locals {
  types = { general = "m5.large", a10g = "g5.xlarge" }
}

resource "aws_launch_template" "managed" {
  for_each      = local.types
  name          = each.key
  instance_type = each.value
}

resource "aws_eks_node_group" "managed" {
  for_each               = local.types
  cluster_name           = var.name
  node_group_name_prefix = "${each.key}-"
  node_role_arn          = var.role
  subnet_ids             = var.subnets
  labels                 = { tier = "worker", job = each.key }
  launch_template {
    id      = aws_launch_template.managed[each.key].id
    version = aws_launch_template.managed[each.key].latest_version
  }
  dynamic "taint" {
    for_each = each.key == "a10g" ? ["nvidia.com/gpu"] : []
    content {
      key    = taint.value
      effect = "NO_SCHEDULE"
    }
  }
  scaling_config {
    min_size     = 0
    desired_size = 0
    max_size     = 2
  }
}

module "template" {
  source = "../template"
}

module "training" {
  source   = "../self-managed"
  for_each = toset(["a100"])
  name     = each.key
  template = module.template.id
  subnets  = var.subnets
}
