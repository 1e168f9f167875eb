# Writes the probit, cloglog, Poisson and ordinal reference cases to the working directory.
# Usage: Rscript families.R (requires MASS, sandwich and jsonlite). README.txt defines the keys.
#
# glm and polr stop on the change in deviance, which leaves errors near 1e-8 in the estimates.
# Newton steps on analytic derivatives refine them. assert_close compares the refined figures
# with R's own functions.

library(MASS)
options(contrasts = c("contr.treatment", "contr.treatment"), warn = 2)
GLM_CONTROL <- glm.control(epsilon = 1e-15, maxit = 200)
POLR_CONTROL <- list(reltol = 1e-16, maxit = 10000)

assert_close <- function(actual, expected, tolerance = 1e-6) {
  error <- max(abs(actual - expected) / pmax(abs(expected), 1e-2))
  if (!(error < tolerance)) stop(deparse(substitute(actual)), " has relative error ", error)
}

# The inverse link and its first two derivatives.
INVERSE_LINKS <- list(
  probit = list(pnorm, dnorm, \(z) -z * dnorm(z)),
  cloglog = list(\(z) -expm1(-exp(z)), \(z) exp(z - exp(z)), \(z) -expm1(z) * exp(z - exp(z))),
  poisson = list(exp, exp, exp),
  ordinal = list(plogis, dlogis, \(z) -dlogis(z) * tanh(z / 2))
)

# Returns the log-probability of a 0/1 outcome, and its first two derivatives in eta, as columns.
evaluate_bernoulli <- function(family, eta, outcome) {
  if (family == "probit") {
    z <- (2 * outcome - 1) * eta
    ratio <- exp(dnorm(z, log = TRUE) - pnorm(z, log.p = TRUE))
    return(cbind(pnorm(z, log.p = TRUE), (2 * outcome - 1) * ratio, -ratio * (z + ratio)))
  }
  hazard <- exp(eta)
  if (outcome == 0) return(cbind(-hazard, -hazard, -hazard))
  ratio <- hazard / expm1(hazard)
  cbind(log(-expm1(-hazard)), ratio, ratio * (1 - hazard - ratio))
}

# Returns the derivative of (thresholds[k] - x %*% coef) in c(coef, thresholds), for each row.
build_threshold_design <- function(x, k, threshold_count) {
  cbind(-x, outer(rep_len(k, nrow(x)), seq_len(threshold_count), "=="))
}

# Returns the log-likelihood (without constants), the weighted row scores, the observed
# information, and the sandwich meat that treats each unit of weight as an independent row.
evaluate_likelihood <- function(model, theta) with(model, {
  if (family == "ordinal") {
    eta <- drop(x %*% theta[seq_len(ncol(x))]) + offset
    thresholds <- c(-Inf, tail(theta, threshold_count), Inf)
    upper <- thresholds[y + 1] - eta
    lower <- thresholds[y] - eta
    upper_design <- build_threshold_design(x, y, threshold_count)
    lower_design <- build_threshold_design(x, y - 1, threshold_count)
    probability <- plogis(upper) - plogis(lower)
    unit_scores <- (dlogis(upper) * upper_design - dlogis(lower) * lower_design) / probability
    compute_curvature <- \(z, design) {
      crossprod(design, w * INVERSE_LINKS$ordinal[[3]](z) / probability * design)
    }
    meat <- crossprod(unit_scores, w * unit_scores)
    return(list(
      loglik = sum(w * log(probability)), scores = w * unit_scores, counts_meat = meat,
      information = meat - compute_curvature(upper, upper_design) +
        compute_curvature(lower, lower_design)
    ))
  }
  eta <- drop(x %*% theta) + offset
  if (family == "poisson") {
    rows <- w * cbind(y * eta - exp(eta), y - exp(eta), -exp(eta))
    squares <- w * (y - exp(eta))^2
  } else {
    success <- evaluate_bernoulli(family, eta, 1)
    failure <- evaluate_bernoulli(family, eta, 0)
    rows <- w * (y * success + (1 - y) * failure)
    squares <- w * (y * success[, 2]^2 + (1 - y) * failure[, 2]^2)
  }
  list(
    loglik = sum(rows[, 1]), scores = rows[, 2] * x, counts_meat = crossprod(x, squares * x),
    information = crossprod(x, -rows[, 3] * x)
  )
})

# Maximizes over theta[free]. Stops after two successive gradients with max norm below 1e-10.
maximize_likelihood <- function(model, theta, free = seq_along(theta)) {
  previous_norm <- Inf
  for (iteration in 1:100) {
    state <- evaluate_likelihood(model, theta)
    gradient <- colSums(state$scores)[free]
    gradient_norm <- max(abs(gradient))
    if (max(gradient_norm, previous_norm) < 1e-10) {
      return(c(state, list(theta = theta, gradient_norm = gradient_norm)))
    }
    previous_norm <- gradient_norm
    step <- replace(0 * theta, free, solve(state$information[free, free], gradient))
    while (!isTRUE(evaluate_likelihood(model, theta + step)$loglik > state$loglik - 1e-8)) {
      step <- step / 2
    }
    theta <- theta + step
  }
  stop("no convergence in 100 Newton steps: gradient_norm = ", gradient_norm)
}

# Returns the model's arrays and the refined estimates of a glm or polr fit.
refine_fit <- function(fit, family) {
  frame <- model.frame(fit)
  model <- list(
    family = family, x = model.matrix(terms(fit), frame),
    w = model.weights(frame) %||% rep(1, nrow(frame)), offset = model.offset(frame) %||% 0
  )
  if (family == "ordinal") {
    model$x <- model$x[, -1, drop = FALSE]
    model$y <- as.integer(model.response(frame))
    model$threshold_count <- length(fit$zeta)
  } else {
    model$y <- fit$y
    model$w <- fit$prior.weights
  }
  start <- c(coef(fit), fit$zeta)
  optimum <- maximize_likelihood(model, start)
  assert_close(start, optimum$theta, 1e-4)
  c(optimum, list(model = model))
}

compute_profile_bounds <- function(optimum, covariance, name) {
  index <- match(name, names(optimum$theta))
  compute_excess <- function(distance) {
    start <- optimum$theta + distance * covariance[, index] / sqrt(covariance[index, index])
    refit <- maximize_likelihood(optimum$model, start, -index)
    2 * (optimum$loglik - refit$loglik) - qchisq(0.95, 1)
  }
  distances <- sapply(list(c(-3, -1), c(1, 3)), \(x) uniroot(compute_excess, x, tol = 1e-14)$root)
  unname(optimum$theta[index] + distances * sqrt(covariance[index, index]))
}

# Returns the weighted mean of the fitted values at design x, or of their derivative in a column.
# The result has one row per class: the value, followed by its gradient in theta.
compute_average_response <- function(model, theta, x, column = NULL) {
  link <- INVERSE_LINKS[[model$family]]
  shares <- model$w / sum(model$w)
  compute_average <- function(design, offset) {
    z <- drop(design %*% theta) + offset
    if (is.null(column)) {
      return(c(sum(shares * link[[1]](z)), colSums(shares * link[[2]](z) * design)))
    }
    direction <- (names(theta) == column) * if (model$family == "ordinal") -1 else 1
    slope <- sum(direction * theta)
    density <- sum(shares * link[[2]](z))
    c(slope * density, density * direction + slope * colSums(shares * link[[3]](z) * design))
  }
  if (model$family != "ordinal") return(rbind(compute_average(x, model$offset)))
  cumulative <- t(sapply(seq_len(model$threshold_count), \(k) {
    compute_average(build_threshold_design(x, k, model$threshold_count), -model$offset)
  }))
  diff(rbind(0, cumulative, c(is.null(column), 0 * theta)))
}

# Requires a formula without interactions. A factor or a 0/1 column gets a discrete change.
compute_marginal_effects <- function(optimum, covariance, factors) {
  x <- optimum$model$x
  compute_average <- \(...) compute_average_response(optimum$model, optimum$theta, ...)
  sapply(setdiff(colnames(x), "(Intercept)"), simplify = FALSE, function(column) {
    is_discrete <- all(x[, column] %in% 0:1)
    if (is_discrete) {
      factor_columns <- lapply(names(factors), \(name) paste0(name, factors[[name]][-1]))
      reference <- x
      reference[, c(column, unlist(Filter(\(names) column %in% names, factor_columns)))] <- 0
      changed <- reference
      changed[, column] <- 1
      effect <- compute_average(changed) - compute_average(reference)
    } else {
      effect <- compute_average(x, column)
    }
    jacobian <- effect[, -1, drop = FALSE]
    list(
      kind = if (is_discrete) "discrete" else "derivative", effect = unname(effect[, 1]),
      se = unname(sqrt(rowSums(jacobian %*% covariance * jacobian)))
    )
  })
}

# Returns a pandas.eval expression for each column of the design matrix.
build_design_expressions <- function(terms, factors) {
  expressions <- replace(terms, terms == "(Intercept)", "1")
  for (name in names(factors)) for (level in factors[[name]]) {
    literal <- if (is.character(level)) sprintf("'%s'", level) else level
    expressions[terms == paste0(name, level)] <- sprintf("(%s == %s)", name, literal)
  }
  expressions
}

# `columns` holds expressions that are valid in both R and pandas.eval.
write_case <- function(name, family, dataset, formula, columns, factors = NULL, profiled) {
  is_ordinal <- family == "ordinal"
  data <- getExportedValue(dataset[1], dataset[2])
  for (variable in names(factors)) {
    data[[variable]] <- factor(as.character(data[[variable]]), factors[[variable]])
  }
  if (is_ordinal && !columns$response %in% names(data)) {
    data$y <- factor(eval(str2lang(columns$response), data))
  }
  offset_term <- if (!is.null(columns$offset)) sprintf(" + offset(%s)", columns$offset)
  build_call <- function(formula) {
    paste0(
      if (is_ordinal) "polr(" else "glm(", formula, offset_term, ", data = data, ",
      if (!is.null(columns$weights)) sprintf("weights = %s, ", columns$weights),
      switch(family, ordinal = "Hess = TRUE", poisson = "family = poisson",
             sprintf("family = binomial('%s')", family)),
      ", control = ", deparse(if (is_ordinal) POLR_CONTROL else GLM_CONTROL[1:2]), ")"
    )
  }
  fit_formula <- function(formula) {
    # At epsilon = 1e-15 rounding can prevent glm's stopping rule; refine_fit checks convergence.
    suppressWarnings(eval(str2lang(build_call(formula)), environment(fit_formula)))
  }
  fit <- fit_formula(formula)
  optimum <- refine_fit(fit, family)
  model <- optimum$model
  theta <- optimum$theta
  covariance <- solve(optimum$information)
  compute_se <- \(meat) unname(sqrt(diag(covariance %*% meat %*% covariance)))

  labels <- attr(terms(fit), "term.labels")
  refit_terms <- function(labels) {
    refine_fit(fit_formula(paste(sub("~.*", "~", formula), paste(c(1, labels), collapse = " + "))),
               family)
  }
  reduced <- lapply(labels, \(label) refit_terms(setdiff(labels, label)))
  lr <- sapply(reduced, \(refit) 2 * (optimum$loglik - refit$loglik))
  df <- sapply(reduced, \(refit) length(theta) - length(refit$theta))
  assert_close(lr, suppressWarnings(drop1(fit, test = "Chisq"))$LRT[-1])
  null_deviance <- deviance(fit) + 2 * (optimum$loglik - refit_terms(NULL)$loglik)

  coef_indexes <- seq_len(ncol(model$x))
  eta <- drop(model$x %*% theta[coef_indexes]) + model$offset
  if (is_ordinal) {
    assert_close(optimum$loglik, c(logLik(fit)), 1e-12)
    assert_close(sqrt(diag(covariance)), sqrt(diag(vcov(fit))), 1e-2)
    thresholds <- unname(theta[-coef_indexes])
    fitted <- t(diff(rbind(0, plogis(outer(thresholds, eta[1:5], "-")), 1)))
    assert_close(fitted, fitted(fit)[1:5, ], 1e-5)
    specific <- list(thresholds = thresholds, unpolished = list(
      coef = unname(coef(fit)), thresholds = unname(fit$zeta), se = unname(sqrt(diag(vcov(fit))))
    ))
  } else {
    fitted <- INVERSE_LINKS[[family]][[1]](eta[1:5])
    assert_close(fitted, fitted(fit)[1:5])
    assert_close(null_deviance, fit$null.deviance, 1e-11)
    # One more iteration from theta makes vcov use the working weights at the refined estimates.
    refined <- suppressWarnings(update(fit, start = theta, control = list(maxit = 1)))
    assert_close(crossprod(optimum$scores), crossprod(sandwich::estfun(refined)), 1e-8)
    if (family == "poisson") assert_close(covariance, vcov(refined), 1e-10)
    specific <- list(
      se_expected = unname(sqrt(diag(vcov(refined)))),
      se_HC0_expected = unname(sqrt(diag(sandwich::sandwich(refined)))),
      pearson_chi2 = sum(residuals(refined, "pearson")^2), df_null = fit$df.null,
      unpolished = list(coef = unname(coef(fit)), se = unname(sqrt(diag(vcov(fit)))))
    )
  }
  results <- c(
    list(coef = unname(theta[coef_indexes]), se_observed = unname(sqrt(diag(covariance))),
         se_HC0_observed = compute_se(crossprod(optimum$scores))),
    if (any(model$w != 1) && all(model$w %% 1 == 0)) {
      list(se_HC0_observed_counts = compute_se(optimum$counts_meat))
    },
    specific,
    list(
      loglik = c(logLik(fit)), aic = AIC(fit), bic = BIC(fit), nobs = nobs(fit),
      deviance = deviance(fit), null_deviance = null_deviance, df_residual = df.residual(fit),
      fitted_first5 = unname(fitted),
      drop1 = list(terms = I(labels), df = I(df), lr = I(lr),
                   p = I(pchisq(lr, df, lower.tail = FALSE))),
      profile_ci95 = sapply(profiled, simplify = FALSE, \(name) {
        compute_profile_bounds(optimum, covariance, name)
      }),
      margins = compute_marginal_effects(optimum, covariance, factors),
      gradient_norm = optimum$gradient_norm
    )
  )
  terms <- union("(Intercept)", colnames(model$x))
  case <- c(
    list(family = family, dataset = dataset, formula = formula),
    if (!is.null(factors)) list(factors = factors),
    columns,
    if (is_ordinal) list(classes = type.convert(fit$lev, as.is = TRUE),
                         threshold_names = names(fit$zeta)),
    list(
      terms = terms, design = build_design_expressions(terms, factors), call = build_call(formula),
      tool = c(paste("R", getRversion()), sapply(c("MASS", "sandwich"), USE.NAMES = FALSE, \(name) {
        paste(name, packageDescription(name)$Version)
      })),
      results = results
    )
  )
  writeLines(jsonlite::toJSON(case, auto_unbox = TRUE, digits = I(15)), paste0(name, ".json"))
}

BIRTHWT <- c("MASS", "birthwt")
RACE <- list(race = 1:3)
for (family in c("probit", "cloglog")) {
  write_case(paste0("birthwt_", family), family, BIRTHWT,
             "low ~ age + lwt + race + smoke + ht + ui", list(response = "low"), RACE,
             c("lwt", "ht"))
  write_case(paste0("birthwt_", family, "_weights_offset"), family, BIRTHWT,
             "low ~ age + race + smoke + ht",
             list(response = "low", weights = "ftv + 1", offset = "-0.01 * (lwt - 130)"), RACE,
             c("age", "ht"))
  write_case(paste0("menarche_", family), family, c("MASS", "menarche"),
             "cbind(Menarche, Total - Menarche) ~ Age",
             list(response = "Menarche", trials = "Total"), NULL, c("(Intercept)", "Age"))
  write_case(paste0("esoph_", family), family, c("datasets", "esoph"),
             "cbind(ncases, ncontrols) ~ agegp + alcgp + tobgp",
             list(response = "ncases", trials = "ncases + ncontrols"),
             lapply(esoph[1:3], levels), c("alcgp120+", "tobgp30+"))
}

write_case("warpbreaks_poisson", "poisson", c("datasets", "warpbreaks"), "breaks ~ wool + tension",
           list(response = "breaks"), lapply(warpbreaks[2:3], levels), c("woolB", "tensionH"))
write_case("insurance_poisson_offset", "poisson", c("MASS", "Insurance"),
           "Claims ~ District + Group + Age", list(response = "Claims", offset = "log(Holders)"),
           c(list(District = 1:4), lapply(Insurance[2:3], levels)), c("District4", "Age>35"))
write_case("traffic_poisson_weights", "poisson", c("MASS", "Traffic"), "y ~ day + year + limit",
           list(response = "y", weights = "day / 46.5"),
           list(year = 1961:1962, limit = c("no", "yes")), c("day", "limityes"))

WEIGHT_CLASS <- "1 * (bwt >= 2000) + 1 * (bwt >= 2500) + 1 * (bwt >= 3000) + 1 * (bwt >= 3500)"
write_case("housing_ordinal_weights", "ordinal", c("MASS", "housing"), "Sat ~ Infl + Type + Cont",
           list(response = "Sat", weights = "Freq"), lapply(housing[2:4], levels),
           c("InflHigh", "ContHigh", "Low|Medium"))
write_case("birthwt_ordinal", "ordinal", BIRTHWT, "y ~ age + lwt + race + smoke + ui",
           list(response = WEIGHT_CLASS), RACE, c("lwt", "smoke", "1|2"))
write_case("birthwt_ordinal_offset", "ordinal", BIRTHWT, "y ~ age + race + smoke + ui",
           list(response = WEIGHT_CLASS, offset = "0.01 * (lwt - 130)"), RACE,
           c("age", "smoke", "1|2"))
