from . import comparison as comparison
from . import diagnostics as diagnostics
from . import equations as equations
from . import prediction as prediction
from . import profile as profile
