variable "project" {
  description = "The project's id"
  type        = string
}

variable "zone" {
  description = "A zone that offers TDX on the machine type"
  type        = string
  default     = "us-central1-a"
}

variable "name" {
  description = "Starts the name of everything that is made"
  type        = string
  default     = "anchorite"
}

variable "image" {
  description = "The folder that `anchorite image build --cloud gcp` wrote"
  type        = string
}

variable "key_disk" {
  description = "The file that `anchorite key-disk` wrote"
  type        = string
}

variable "machine_type" {
  description = "A c3-standard type, or with a GPU image a3-highgpu-1g"
  type        = string
  default     = "c3-standard-4"
}

variable "spot" {
  description = "Whether to rent a Spot VM, which a3-highgpu-1g needs"
  type        = bool
  default     = false
}

variable "tenant_ranges" {
  description = "The addresses from which tenants may connect, such as [\"192.0.2.0/24\"]"
  type        = list(string)

  validation {
    condition     = length(var.tenant_ranges) > 0 && alltrue([for range in var.tenant_ranges : can(cidrnetmask(range))])
    error_message = "Give at least one IPv4 range, such as 192.0.2.0/24."
  }
}

variable "tenant_port" {
  description = "The port of `listen` in the launcher's config"
  type        = number
  default     = 8443
}

variable "launcher_disk_gb" {
  description = "Room for the models and the sealed blocks"
  type        = number
  default     = 100
}
