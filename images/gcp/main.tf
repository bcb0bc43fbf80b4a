# One confidential guest, and an ordinary VM for its launcher. docs/google-cloud.md is the manual.
# It has been validated, and never applied.

terraform {
  required_version = ">= 1.6"
  required_providers {
    google = {
      source  = "hashicorp/google"
      version = "~> 7.0"
    }
  }
}

provider "google" {
  project = var.project
  region  = local.region
  zone    = var.zone
}

locals {
  region   = replace(var.zone, "/-[a-z]$/", "")
  gpu_disk = "${var.image}/gpu-disk.tar.gz"
  disks = merge(
    { boot = "${var.image}/disk.tar.gz", key = var.key_disk },
    fileexists(local.gpu_disk) ? { gpu = local.gpu_disk } : {},
  )
  # A changed file then makes a new image, and so a new guest.
  names = { for role, file in local.disks : role => "${var.name}-${role}-${substr(filesha256(file), 0, 12)}" }
}

resource "google_storage_bucket" "disks" {
  name                        = "${var.project}-${var.name}-disks"
  location                    = local.region
  uniform_bucket_level_access = true
  public_access_prevention    = "enforced"
}

resource "google_storage_bucket_object" "disk" {
  for_each = local.disks
  bucket   = google_storage_bucket.disks.name
  name     = "${local.names[each.key]}.tar.gz"
  source   = each.value
}

resource "google_compute_image" "disk" {
  for_each = local.disks
  name     = local.names[each.key]

  raw_disk {
    source = "https://storage.googleapis.com/${google_storage_bucket.disks.name}/${google_storage_bucket_object.disk[each.key].name}"
  }

  dynamic "guest_os_features" {
    for_each = each.key == "boot" ? ["UEFI_COMPATIBLE", "TDX_CAPABLE", "GVNIC"] : []
    content {
      type = guest_os_features.value
    }
  }
}

resource "google_compute_disk" "further" {
  for_each = { for role, name in local.names : role => name if role != "boot" }
  name     = each.value
  image    = google_compute_image.disk[each.key].self_link
  type     = "pd-balanced"
  size     = 10
}

resource "google_compute_instance" "guest" {
  name         = "${var.name}-guest"
  machine_type = var.machine_type
  tags         = ["${var.name}-guest"]

  confidential_instance_config {
    confidential_instance_type = "TDX"
  }

  # The kernel has no signature that Google knows. RTMR1 is what binds it.
  shielded_instance_config {
    enable_secure_boot = false
  }

  scheduling {
    on_host_maintenance         = "TERMINATE"
    provisioning_model          = var.spot ? "SPOT" : "STANDARD"
    preemptible                 = var.spot
    automatic_restart           = !var.spot
    instance_termination_action = var.spot ? "STOP" : null
  }

  boot_disk {
    initialize_params {
      image = google_compute_image.disk["boot"].self_link
      type  = "pd-balanced"
      size  = 10
    }
  }

  dynamic "attached_disk" {
    for_each = google_compute_disk.further
    content {
      source = attached_disk.value.self_link
    }
  }

  network_interface {
    subnetwork = google_compute_subnetwork.main.id
    network_ip = google_compute_address.channel.address
    nic_type   = "GVNIC"
    access_config {
      nat_ip = google_compute_address.tenants.address
    }
  }
}

resource "google_compute_instance" "launcher" {
  name         = "${var.name}-launcher"
  machine_type = "e2-standard-2"
  tags         = ["${var.name}-launcher"]

  boot_disk {
    initialize_params {
      image = "debian-cloud/debian-12"
      size  = var.launcher_disk_gb
    }
  }

  # It needs a way out, for models and collateral.
  network_interface {
    subnetwork = google_compute_subnetwork.main.id
    access_config {}
  }
}

output "appliance" {
  description = "What tenants connect to"
  value       = "https://${google_compute_address.tenants.address}:${var.tenant_port}"
}

output "remote_address" {
  description = "For `remote.address` in the launcher's config"
  value       = google_compute_address.channel.address
}
