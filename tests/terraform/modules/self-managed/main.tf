variable "name" {}
variable "template" {}
variable "subnets" {}

resource "aws_autoscaling_group" "this" {
  name                      = var.name
  min_size                  = 0
  max_size                  = 2
  vpc_zone_identifier       = var.subnets
  wait_for_capacity_timeout = "0"
  launch_template {
    id      = var.template
    version = "$Latest"
  }
  dynamic "tag" {
    for_each = { "label/role" = "gpu", "resources/vpc.amazonaws.com/efa" = "4" }
    content {
      key                 = "k8s.io/cluster-autoscaler/node-template/${tag.key}"
      value               = tag.value
      propagate_at_launch = true
    }
  }
}

resource "aws_autoscaling_group" "spot" {
  name                      = "spot"
  min_size                  = 0
  max_size                  = 2
  vpc_zone_identifier       = var.subnets
  wait_for_capacity_timeout = "0"
  mixed_instances_policy {
    launch_template {
      launch_template_specification {
        launch_template_name = aws_launch_template.spot.name
      }
      override {
        instance_type = "g4dn.xlarge"
      }
      override {
        instance_type = "g4dn.12xlarge"
      }
    }
  }
  tag {
    key                 = "k8s.io/cluster-autoscaler/node-template/taint/nvidia.com/gpu"
    value               = "true:NoSchedule"
    propagate_at_launch = true
  }
}

resource "aws_launch_template" "spot" {
  name          = "spot"
  image_id      = "ami-12c6146b"
  instance_type = "m5.large"
}
