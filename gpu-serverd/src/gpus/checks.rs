//! Reads one GPU's sensors and fault records through NVML.

use outboard_nvml::{Error, Handle, Nvml, One, query_value, sys};

/// The Xid events after which NVIDIA's catalog calls for a reset: a double-bit or uncontained memory error (48, 95,
/// 140), a halted microcontroller (62), a failed row remapping (64), an NVLink error (74), a GPU that fell off the bus
/// (79), and GSP failures (119, 120, 143). A program can cause most others, and must not take a GPU out of service.
const FATAL_XIDS: [u64; 10] = [48, 62, 64, 74, 79, 95, 119, 120, 140, 143];
/// Keeps a program that causes events continuously from stalling a check.
const MAX_EVENTS_PER_CHECK: usize = 256;

/// A description of why a GPU is unusable.
pub type Fault = String;

/// A field is `None` if the GPU or its driver does not report it. A MIG instance has the values of its GPU.
#[derive(Clone, Copy, Default)]
pub struct Telemetry {
    pub utilization_percent: Option<u32>,
    pub celsius: Option<u32>,
    pub milliwatts: Option<u32>,
    throttle_reasons: Option<u64>,
    pub corrected_errors: Option<u64>,
    pub uncorrected_errors: Option<u64>,
    pub xid_count: Option<u64>,
    pub last_xid: u64,
}

impl Telemetry {
    pub fn is_power_throttled(&self) -> Option<bool> {
        Some(self.throttle_reasons? & u64::from(sys::nvmlClocksEventReasonSwPowerCap) != 0)
    }

    pub fn is_thermally_throttled(&self) -> Option<bool> {
        let reasons = sys::nvmlClocksEventReasonSwThermalSlowdown | sys::nvmlClocksThrottleReasonHwSlowdown;
        Some(self.throttle_reasons? & u64::from(reasons) != 0)
    }
}

pub struct GpuChecker {
    nvml: Nvml,
    uuid: String,
    /// Freed by NVML's shutdown.
    event_set: Option<Handle>,
    fatal_xid: Option<u64>,
    has_joined_fabric: bool,
    pub telemetry: Telemetry,
}

impl GpuChecker {
    pub fn new(uuid: String) -> Result<Self, Error> {
        let (nvml, telemetry) = (Nvml::open()?, Telemetry::default());
        Ok(Self { nvml, uuid, event_set: None, fatal_xid: None, has_joined_fabric: false, telemetry })
    }

    /// Updates `telemetry`. A full check also reads the sensors and the driver's fault records, which is slower.
    pub fn check_health(&mut self, is_full_check: bool) -> Result<(), Fault> {
        self.read_xid_events();
        let gpu = match self.nvml.find_physical_gpu(&self.uuid) {
            Err(Error::Call { status: sys::nvmlReturn_enum_NVML_ERROR_UNKNOWN, .. }) => {
                return Err("driver failure".into());
            }
            other => classify_result(other)?,
        };
        let Some(gpu) = gpu else { return Ok(()) };
        let rates = classify_result(query_value(|rates| self.nvml.nvmlDeviceGetUtilizationRates(gpu, rates)))?;
        self.telemetry.utilization_percent = rates.map(|rates| rates.gpu);
        if is_full_check {
            self.event_set = self.event_set.or_else(|| self.subscribe_to_xids(gpu));
            self.read_sensors(gpu);
            self.check_recovery_action(gpu)?;
            self.check_row_remapping(gpu)?;
            self.check_fabric(gpu)?;
        }
        self.fatal_xid.map_or(Ok(()), |xid| Err(format!("Xid {xid}")))
    }

    fn subscribe_to_xids(&mut self, gpu: Handle) -> Option<Handle> {
        let set = query_value(|set| self.nvml.nvmlEventSetCreate(set)).ok()?;
        let result = self.nvml.nvmlDeviceRegisterEvents(gpu, sys::nvmlEventTypeXidCriticalError.into(), set);
        self.telemetry.xid_count = result.ok().map(|()| 0);
        Some(set)
    }

    fn read_xid_events(&mut self) {
        let (Some(set), Some(count)) = (self.event_set, &mut self.telemetry.xid_count) else { return };
        let events = std::iter::from_fn(|| query_value(|event| self.nvml.nvmlEventSetWait_v2(set, event, 0)).ok());
        for xid in events.take(MAX_EVENTS_PER_CHECK).map(|event| event.eventData) {
            (*count, self.telemetry.last_xid) = (*count + 1, xid);
            self.fatal_xid = self.fatal_xid.or(FATAL_XIDS.contains(&xid).then_some(xid));
        }
    }

    fn read_sensors(&mut self, gpu: Handle) {
        let nvml = &self.nvml;
        let count_errors = |error_type| {
            let counter_type = sys::nvmlEccCounterType_enum_NVML_VOLATILE_ECC;
            query_value(|count| nvml.nvmlDeviceGetTotalEccErrors(gpu, error_type, counter_type, count)).ok()
        };
        let sensor = sys::nvmlTemperatureSensors_enum_NVML_TEMPERATURE_GPU;
        self.telemetry = Telemetry {
            celsius: query_value(|celsius| nvml.nvmlDeviceGetTemperature(gpu, sensor, celsius)).ok(),
            milliwatts: query_value(|milliwatts| nvml.nvmlDeviceGetPowerUsage(gpu, milliwatts)).ok(),
            throttle_reasons: query_value(|reasons| nvml.nvmlDeviceGetCurrentClocksThrottleReasons(gpu, reasons)).ok(),
            corrected_errors: count_errors(sys::nvmlMemoryErrorType_enum_NVML_MEMORY_ERROR_TYPE_CORRECTED),
            uncorrected_errors: count_errors(sys::nvmlMemoryErrorType_enum_NVML_MEMORY_ERROR_TYPE_UNCORRECTED),
            ..self.telemetry
        };
    }

    /// Driver 550 lacks this field, so there only Xid events show that a reset is needed.
    fn check_recovery_action(&self, gpu: Handle) -> Result<(), Fault> {
        let field = classify_result(query_value(|field: &mut sys::nvmlFieldValue_t| {
            field.fieldId = sys::field_id::NVML_FI_DEV_GET_GPU_RECOVERY_ACTION;
            self.nvml.nvmlDeviceGetFieldValues(gpu, One::Element, field)
        }))?;
        // SAFETY: every member of the union is a number, and the union was zeroed.
        match field.filter(|field| field.nvmlReturn == 0).map(|field| unsafe { field.value.uiVal }) {
            None | Some(sys::nvmlDeviceGpuRecoveryAction_s_NVML_GPU_RECOVERY_ACTION_NONE) => Ok(()),
            Some(_) => Err("reset or reboot requested by the driver".into()),
        }
    }

    fn check_row_remapping(&self, gpu: Handle) -> Result<(), Fault> {
        let query = |has_failed: &mut u32| self.nvml.nvmlDeviceGetRemappedRows(gpu, &mut 0, &mut 0, &mut 0, has_failed);
        match classify_result(query_value(query))? {
            None | Some(0) => Ok(()),
            Some(_) => Err("memory row remapping failed".into()),
        }
    }

    /// A GPU whose NVLinks are disabled on purpose never joins the fabric, so only leaving it or failing counts.
    fn check_fabric(&mut self, gpu: Handle) -> Result<(), Fault> {
        let Some(info) = classify_result(query_value(|info| self.nvml.nvmlDeviceGetGpuFabricInfo(gpu, info)))? else {
            return Ok(());
        };
        match (u32::from(info.state), info.status) {
            (sys::NVML_GPU_FABRIC_STATE_COMPLETED, sys::nvmlReturn_enum_NVML_SUCCESS) => self.has_joined_fabric = true,
            (sys::NVML_GPU_FABRIC_STATE_COMPLETED, sys::nvmlReturn_enum_NVML_ERROR_NOT_SUPPORTED) => {}
            (sys::NVML_GPU_FABRIC_STATE_COMPLETED, status) => {
                return Err(format!("NVLink fabric registration failed with NVML error {status}"));
            }
            _ if self.has_joined_fabric => return Err("no longer registered with the NVLink fabric".into()),
            _ => {}
        }
        Ok(())
    }
}

/// Most NVML errors only mean that a query does not apply to the device. Those become `Ok(None)`.
fn classify_result<T>(result: Result<T, Error>) -> Result<Option<T>, Fault> {
    match result {
        Err(Error::Call { status: sys::nvmlReturn_enum_NVML_ERROR_GPU_IS_LOST, .. }) => {
            Err("fallen off the bus".into())
        }
        Err(Error::Call { status: sys::nvmlReturn_enum_NVML_ERROR_RESET_REQUIRED, .. }) => Err("reset required".into()),
        other => Ok(other.ok()),
    }
}
