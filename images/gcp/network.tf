resource "google_compute_network" "main" {
  name                    = var.name
  auto_create_subnetworks = false
}

resource "google_compute_subnetwork" "main" {
  name          = var.name
  network       = google_compute_network.main.id
  ip_cidr_range = "10.84.0.0/24"
}

resource "google_compute_address" "channel" {
  name         = "${var.name}-channel"
  address_type = "INTERNAL"
  subnetwork   = google_compute_subnetwork.main.id
  address      = "10.84.0.10"
}

resource "google_compute_address" "tenants" {
  name = "${var.name}-tenants"
}

resource "google_compute_firewall" "tenants" {
  name          = "${var.name}-tenants"
  network       = google_compute_network.main.id
  source_ranges = var.tenant_ranges
  target_tags   = ["${var.name}-guest"]

  allow {
    protocol = "tcp"
    ports    = [var.tenant_port]
  }
}

resource "google_compute_firewall" "channel" {
  name        = "${var.name}-channel"
  network     = google_compute_network.main.id
  source_tags = ["${var.name}-launcher"]
  target_tags = ["${var.name}-guest"]

  allow {
    protocol = "tcp"
    ports    = [8442]
  }
}

# The range is that of Google's Identity-Aware Proxy.
resource "google_compute_firewall" "ssh" {
  name          = "${var.name}-ssh"
  network       = google_compute_network.main.id
  source_ranges = ["35.235.240.0/20"]
  target_tags   = ["${var.name}-launcher"]

  allow {
    protocol = "tcp"
    ports    = [22]
  }
}
