resource "aws_launch_template" "this" {
  name          = "training"
  image_id      = "ami-12c6146b"
  instance_type = "p4d.24xlarge"
  user_data = base64encode(<<-SH
    #!/bin/bash
    export PASSWORD=hush-user-data
    /etc/eks/bootstrap.sh main --kubelet-extra-args \
      '--node-labels=role=gpu,job=train --register-with-taints=nvidia.com/gpu=true:NoSchedule'
  SH
  )
  dynamic "network_interfaces" {
    for_each = range(4)
    content {
      network_card_index = network_interfaces.value
      interface_type     = "efa"
    }
  }
}

output "id" {
  value = aws_launch_template.this.id
}
