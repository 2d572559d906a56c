from hardware.faults import fresh_routes, gate
from hardware.stand_in import fresh_hardware, no_driver, nvml, nvml_path

__all__ = ["fresh_hardware", "fresh_routes", "gate", "no_driver", "nvml", "nvml_path"]
